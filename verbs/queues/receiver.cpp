#include "verbs/queues/receiver.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "core/fail.hpp"

namespace shardwire::verbs {
namespace {

using transport::kMaxMessageBytes;

constexpr int kReceiveBuffers = transport::kMostUnhandledMessages;

}  // namespace

Hold ReceiverSet::open(transport::MessageHandler handler) {
  const std::lock_guard lock(mutex_);
  handler_ = std::move(handler);
  return on_release([this] {
    const std::lock_guard closing(mutex_);
    handler_ = nullptr;
  });
}

bool ReceiverSet::is_open() {
  const std::lock_guard lock(mutex_);
  return handler_ != nullptr;
}

void ReceiverSet::poll() {
  const std::lock_guard lock(mutex_);
  for (Receiver* receiver : receivers_) receiver->take_messages();
}

std::shared_ptr<Receiver> Receiver::create(Poller& poller, ReceiverSet& set,
                                           const Hardware& hardware, const Path& path,
                                           const QueueEnd& reader) {
  auto receiver = std::make_shared<Receiver>(set, hardware, path, reader);
  poller.watch(receiver);
  return receiver;
}

Receiver::Receiver(ReceiverSet& set, const Hardware& hardware, const Path& path,
                   const QueueEnd& reader)
    : set_(&set),
      device_(&path.device()),
      depth_(std::min({kReceiveBuffers, device_->limits().max_qp_wr, device_->limits().max_cqe})),
      buffers_(Mapping::anonymous(depth_ * kMaxMessageBytes)),
      pinned_(hardware, 0, {.data = buffers_->data(), .size = buffers_->size()},
              transport::Access::Destination, {device_}),
      keys_(pinned_.local_keys(path.local.device)),
      completions_(device_->own(
          driver().create_cq(device_->context(), static_cast<int>(depth_),
                             static_cast<Watcher*>(this), device_->completion_events(), 0),
          "create a completion queue")),
      pair_(QueuePair::for_owner(*path.port, reader.reads_in_flight, completions_.get(), depth_)) {
  int number = ibv_req_notify_cq(completions_.get(), 0);
  for (std::uint32_t i = 0; i < depth_ && number == 0; ++i) number = post_buffer(i);
  if (number != 0) fail_system("prepare a queue pair for messages", number);
  pair_.connect(path, reader);
  const std::lock_guard lock(set_->mutex_);
  set_->receivers_.push_back(this);
}

// The sender counts a message as delivered once the NIC has it, so none may go with the queue.
Receiver::~Receiver() {
  stop_watching();
  pair_.flush();
  const std::lock_guard lock(set_->mutex_);
  take_messages();
  std::erase(set_->receivers_, this);
}

void Receiver::on_completions() {
  const std::lock_guard lock(set_->mutex_);
  // Arming comes first, so that a message is either taken below or raises an event.
  ibv_req_notify_cq(completions_.get(), 0);
  take_messages();
}

void Receiver::take_messages() {
  std::array<ibv_wc, kReceiveBuffers> batch;
  const int count = ibv_poll_cq(completions_.get(), kReceiveBuffers, batch.data());
  for (const ibv_wc& completion : std::span(batch).first(std::max(count, 0))) {
    if (completion.status != IBV_WC_SUCCESS) continue;
    const std::byte* buffer = buffers_->data() + (completion.wr_id * kMaxMessageBytes);
    if (set_->handler_) {
      attempt(
          [&] { set_->handler_({reinterpret_cast<const char*>(buffer), completion.byte_len}); });
    }
    // With too few buffers the sender would wait for ever, and this way it connects again.
    if (post_buffer(completion.wr_id) != 0) pair_.flush();
  }
}

int Receiver::post_buffer(std::uint64_t index) {
  const Chunk buffer = rest_of_chunk(keys_, static_cast<std::int64_t>(index) * kMaxMessageBytes);
  ibv_sge entry{buffer.address, kMaxMessageBytes, buffer.key};
  ibv_recv_wr request{.wr_id = index, .sg_list = &entry, .num_sge = 1};
  ibv_recv_wr* refused = nullptr;
  return ibv_post_recv(pair_.get(), &request, &refused);
}

}  // namespace shardwire::verbs
