#include "verbs/queues/send_queue.hpp"

#include <algorithm>
#include <array>

#include "core/fail.hpp"
#include "core/limits.hpp"

namespace shardwire::verbs {
namespace {

constexpr int kDepth = 256;
constexpr std::uint32_t kBatchesInQueue = 8;
// A chain saves doorbells, which are cheap beside this many bytes; a longer one only keeps the
// device waiting. Soft-RoCE is also much faster without bursts.
constexpr std::int64_t kChainBytes = 64 * kKiB;
constexpr int kMostScatterEntries = 32;
constexpr int kPollBatch = 32;

}  // namespace

// After an error every request completes, signalled or not, so the completion queue is as deep as
// the send queue.
SendQueue::SendQueue(const Port& port, void* context)
    : depth_(std::min({kDepth, port.device->limits().max_qp_wr, port.device->limits().max_cqe})),
      scatter_entries_(scatter_entries_on(*port.device)),
      completions_(
          port.device->own(driver().create_cq(port.device->context(), static_cast<int>(depth_),
                                              context, port.device->completion_events(), 0),
                           "create a completion queue")),
      pair_(QueuePair::for_reader(port, completions_.get(), depth_, scatter_entries_, context)),
      chain_(std::max(1U, depth_ / kBatchesInQueue)),
      entries_(chain_.size() * scatter_entries_) {
  if (const int number = ibv_req_notify_cq(completions_.get(), 0); number != 0) {
    fail_system("arm a completion queue", number);
  }
}

std::uint32_t SendQueue::scatter_entries_on(const Device& device) {
  return std::min({kMostScatterEntries, device.limits().max_sge, device.limits().max_sge_rd});
}

int SendQueue::post_batch(Unroller& requests) {
  const std::uint64_t batch_end = posted_ + chain_.size();
  while (posted_ < batch_end && !requests.done()) {
    std::size_t count = 0;
    for (std::int64_t bytes = 0;
         bytes < kChainBytes && posted_ + count < batch_end && !requests.done(); ++count) {
      ibv_send_wr& request = chain_[count];
      bytes += requests.next(
          request, std::span(entries_).subspan(count * scatter_entries_, scatter_entries_));
      request.wr_id = posted_ + count + 1;
      if (request.wr_id == batch_end || requests.done()) request.send_flags |= IBV_SEND_SIGNALED;
      request.next = &request + 1;
    }
    if (const int number = post(std::span(chain_).first(count)); number != 0) return number;
  }
  return 0;
}

int SendQueue::post(std::span<ibv_send_wr> chain) {
  ibv_send_wr& last = chain.back();
  last.next = nullptr;
  ibv_send_wr* refused = nullptr;
  const int number = ibv_post_send(pair_.get(), chain.data(), &refused);
  // Soft-RoCE names no request if it queued them all and then failed to tell the kernel.
  posted_ = number != 0 && refused != nullptr ? refused->wr_id - 1 : last.wr_id;
  if (number == 0 && (last.send_flags & IBV_SEND_SIGNALED) != 0) last_signalled_ = posted_;
  return number;
}

SendQueue::Polled SendQueue::poll(bool arm) {
  Polled polled;
  if (pair_.get() == nullptr) return polled;
  // Arming comes first, so that a completion is either taken below or raises an event.
  polled.queue_broke = arm && ibv_req_notify_cq(completions_.get(), 0) != 0;
  std::array<ibv_wc, kPollBatch> batch{};
  for (int count = kPollBatch; count == kPollBatch;) {
    count = ibv_poll_cq(completions_.get(), kPollBatch, batch.data());
    polled.queue_broke = polled.queue_broke || count < 0;
    for (const ibv_wc& completion : std::span(batch).first(std::max(count, 0))) {
      ended_ = std::max(ended_, completion.wr_id);
      if (completion.status == IBV_WC_SUCCESS) {
        succeeded_ = completion.wr_id;
      } else if (!polled.first_failure) {
        polled.first_failure = {.request = completion.wr_id, .status = completion.status};
      }
    }
  }
  return polled;
}

bool SendQueue::flush() {
  if (!pair_.flush()) return false;
  if (drained() || last_signalled_ == posted_) return true;
  // A partial post ends in unsignalled requests, which leave no trace if they have succeeded.
  // `has_room` keeps a slot for this marker.
  ibv_send_wr marker{
      .wr_id = posted_ + 1, .opcode = IBV_WR_RDMA_READ, .send_flags = IBV_SEND_SIGNALED};
  return post({&marker, 1}) == 0;
}

bool SendQueue::destroy() {
  if (!pair_.destroy()) return false;
  ended_ = posted_;
  return true;
}

}  // namespace shardwire::verbs
