// Completion queues, completion events and asynchronous events.
#include <fcntl.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <optional>

#include "tests/verbs/double/model.hpp"

namespace shardwire::test::nic {
namespace {

template <class Event>
void push(EventQueue<Event>& queue, const Event& event) {
  queue.events.push_back(event);
  ::eventfd_write(queue.readable.get(), 1);
}

template <class Event, class Predicate>
void discard(EventQueue<Event>& queue, Predicate matches) {
  eventfd_t one = 0;
  for (auto count = std::erase_if(queue.events, matches); count > 0; --count) {
    ::eventfd_read(queue.readable.get(), &one);
  }
}

template <class Event>
std::optional<Event> pop(EventQueue<Event>& queue) {
  if ((::fcntl(queue.readable.get(), F_GETFL) & O_NONBLOCK) == 0) {
    model().violate("an event was awaited on a blocking descriptor, which may never return");
  }
  if (queue.events.empty()) {
    errno = EAGAIN;
    return std::nullopt;
  }
  eventfd_t one = 0;
  ::eventfd_read(queue.readable.get(), &one);
  const Event event = queue.events.front();
  queue.events.pop_front();
  return event;
}

/// The count of unacknowledged events of the object that the event is about, if any.
int* debt_of(const ibv_async_event& event) {
  switch (event.event_type) {
    case IBV_EVENT_CQ_ERR:
      return &static_cast<CompletionQueue*>(event.element.cq)->unacknowledged;
    case IBV_EVENT_QP_ACCESS_ERR:
    case IBV_EVENT_QP_REQ_ERR:
      return &static_cast<QueuePair*>(event.element.qp)->unacknowledged;
    default:
      return nullptr;
  }
}

void discard_events_about(ibv_context* context, const int& debt) {
  discard(static_cast<Context*>(context)->queue,
          [&](const ibv_async_event& event) { return debt_of(event) == &debt; });
}

void add_completion(ibv_cq* cq, const CompletionQueue::Entry& entry) {
  auto& queue = *static_cast<CompletionQueue*>(cq);
  if (queue.overrun) return;
  if (std::ssize(queue.entries) == queue.cqe) {
    model().violate("a completion queue overran");
    queue.overrun = true;
    raise_event(queue.context, {.element = {.cq = &queue}, .event_type = IBV_EVENT_CQ_ERR});
    return;
  }
  queue.entries.push_back(entry);
  if (std::exchange(queue.armed, false) && queue.channel != nullptr) {
    push(static_cast<CompletionChannel*>(queue.channel)->queue, &queue);
  }
}

}  // namespace

FileDescriptor make_event_descriptor() {
  return FileDescriptor(::eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE));
}

void raise_event(ibv_context* context, const ibv_async_event& event) {
  push(static_cast<Context*>(context)->queue, event);
}

void discard_events(const QueuePair& pair) {
  discard_events_about(pair.context, pair.unacknowledged);
}

void complete(QueuePair& pair, const Request& request, ibv_wc_status status) {
  if (status == IBV_WC_SUCCESS && !request.signalled) return;
  // The opcode of a failed completion means nothing.
  const auto done = request.write ? IBV_WC_RDMA_WRITE : IBV_WC_RDMA_READ;
  const auto opcode = status == IBV_WC_SUCCESS ? done : IBV_WC_RECV;
  add_completion(pair.send_cq,
                 {{.wr_id = request.id, .status = status, .opcode = opcode, .qp_num = pair.qp_num},
                  request.position});
}

void complete_receive(QueuePair& pair, const Request& buffer, std::uint32_t length) {
  add_completion(
      pair.recv_cq,
      {{.wr_id = buffer.id, .opcode = IBV_WC_RECV, .byte_len = length, .qp_num = pair.qp_num},
       pair.freed});
}

int poll_completions(ibv_cq* cq, int most, ibv_wc* completions) {
  const Locked nic(cq->context);
  auto& queue = *static_cast<CompletionQueue*>(cq);
  if (!nic.is_null) {
    ++nic->census.polls;
    if (queue.overrun || nic->fault(Call::PollCompletions) != 0) return -1;
  }
  int count = 0;
  for (; count < most && !queue.entries.empty(); ++count) {
    const auto& [completion, position] = queue.entries.front();
    nic->queue_pairs.at(completion.qp_num).freed = position;
    completions[count] = completion;
    queue.entries.pop_front();
  }
  return count;
}

int request_notification(ibv_cq* cq, int solicited_only) {
  const Locked nic(cq->context);
  static_cast<CompletionQueue*>(cq)->armed = solicited_only == 0;
  return 0;
}

extern "C" {

ibv_comp_channel* ibv_create_comp_channel(ibv_context* context) {
  const Locked nic;
  CompletionChannel& channel = nic->channels.emplace_back();
  channel.context = context;
  channel.queue.readable = make_event_descriptor();
  channel.fd = channel.queue.readable.get();
  return &channel;
}

int ibv_destroy_comp_channel(ibv_comp_channel* channel) {
  const Locked nic;
  if (std::ranges::count(nic->completion_queues, channel, &ibv_cq::channel) > 0) {
    return nic->violate("a completion channel was destroyed before its queues", EBUSY);
  }
  erase_object(nic->channels, channel);
  return 0;
}

ibv_cq* ibv_create_cq(ibv_context* context, int cqe, void* cq_context, ibv_comp_channel* channel,
                      int comp_vector) {
  const Locked nic;
  if (cqe < 1 || comp_vector != 0) return refuse(nic->violate("a bad completion queue"));
  if (const int number = nic->fault(Call::CreateCompletionQueue)) return refuse(number);
  CompletionQueue& queue = nic->completion_queues.emplace_back();
  queue.context = context;
  queue.channel = channel;
  queue.cq_context = cq_context;
  queue.cqe = cqe;
  return &queue;
}

int ibv_destroy_cq(ibv_cq* cq) {
  Locked nic;
  for (const auto& [number, pair] : nic->queue_pairs) {
    if (pair.send_cq == cq || pair.recv_cq == cq) {
      return nic->violate("a completion queue was destroyed before its queue pair", EBUSY);
    }
  }
  const auto& queue = *static_cast<CompletionQueue*>(cq);
  discard_events_about(cq->context, queue.unacknowledged);
  if (cq->channel != nullptr) {
    discard(static_cast<CompletionChannel*>(cq->channel)->queue,
            [&](const CompletionQueue* other) { return other == cq; });
  }
  nic->changed.wait(nic.lock, [&] { return queue.unacknowledged == 0; });
  erase_object(nic->completion_queues, cq);
  return 0;
}

int ibv_get_cq_event(ibv_comp_channel* channel, ibv_cq** cq, void** cq_context) {
  const Locked nic(channel->context);
  const auto queue = pop(static_cast<CompletionChannel*>(channel)->queue);
  if (!queue) return -1;
  ++(*queue)->unacknowledged;
  *cq = *queue;
  *cq_context = (*queue)->cq_context;
  return 0;
}

void ibv_ack_cq_events(ibv_cq* cq, unsigned nevents) {
  const Locked nic(cq->context);
  static_cast<CompletionQueue*>(cq)->unacknowledged -= static_cast<int>(nevents);
  if (!nic.is_null) nic->changed.notify_all();
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  const Locked nic;
  const auto next = pop(static_cast<Context*>(context)->queue);
  if (!next) return -1;
  *event = *next;
  if (int* debt = debt_of(*event)) ++*debt;
  return 0;
}

void ibv_ack_async_event(ibv_async_event* event) {
  const Locked nic;
  if (int* debt = debt_of(*event)) --*debt;
  nic->changed.notify_all();
}

const char* ibv_wc_status_str(ibv_wc_status status) {
  static const std::map<ibv_wc_status, const char*> names{
      {IBV_WC_LOC_LEN_ERR, "local length error"},
      {IBV_WC_LOC_PROT_ERR, "local protection error"},
      {IBV_WC_WR_FLUSH_ERR, "Work Request Flushed Error"},
      {IBV_WC_REM_INV_REQ_ERR, "remote invalid request error"},
      {IBV_WC_REM_ACCESS_ERR, "remote access error"},
      {IBV_WC_RETRY_EXC_ERR, "transport retry counter exceeded"}};
  return names.contains(status) ? names.at(status) : "unknown";
}

const char* ibv_event_type_str(ibv_event_type event) {
  return event == IBV_EVENT_DEVICE_FATAL ? "local catastrophic error" : "an event";
}

}  // extern "C"
}  // namespace shardwire::test::nic
