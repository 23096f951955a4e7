#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/immovable.hpp"
#include "verbs/devices/driver.hpp"
#include "verbs/queues/queue_pair.hpp"
#include "verbs/queues/unroller.hpp"

namespace shardwire::verbs {

/// A reader's queue pair and the count of its free slots. Requests are numbered from 1 and end in
/// order, so one completion accounts for all before it. One thread at a time may use it.
class SendQueue : Immovable {
 public:
  struct Failure {
    std::uint64_t request = 0;
    ibv_wc_status status = IBV_WC_GENERAL_ERR;
  };

  struct Polled {
    std::optional<Failure> first_failure;
    bool queue_broke = false;  ///< No completion can be expected any more.
  };

  /// `context` comes back in the events of the queue pair and of its completion queue.
  SendQueue(const Port& port, void* context);

  /// The most that one request has.
  static std::uint32_t scatter_entries_on(const Device& device);

  [[nodiscard]] QueuePair& pair() { return pair_; }
  [[nodiscard]] const QueuePair& pair() const { return pair_; }
  [[nodiscard]] std::uint64_t posted() const { return posted_; }
  /// Every request up to this one has succeeded.
  [[nodiscard]] std::uint64_t succeeded() const { return succeeded_; }
  /// Whether no request can touch memory any more.
  [[nodiscard]] bool drained() const { return ended_ == posted_; }

  /// Whether a whole batch fits. Waiting for that avoids posting many small batches.
  [[nodiscard]] bool has_room() const { return posted_ - ended_ + chain_.size() < depth_; }
  /// Posts a batch of chained requests, the last signalled. Returns an errno if only part went out.
  int post_batch(Unroller& requests);
  /// Takes the completions that have come, and with `arm` asks for an event at the next.
  Polled poll(bool arm);
  /// Has the device end every request. Returns false if their completions will not show it.
  bool flush();
  /// The last resort, which drains the queue without completions. Returns false if it fails.
  bool destroy();

 private:
  int post(std::span<ibv_send_wr> chain);

  std::uint32_t depth_;
  std::uint32_t scatter_entries_;
  Handle<ibv_cq> completions_;
  QueuePair pair_;
  std::vector<ibv_send_wr> chain_;
  std::vector<ibv_sge> entries_;
  std::uint64_t posted_ = 0;
  std::uint64_t last_signalled_ = 0;
  std::uint64_t succeeded_ = 0;
  std::uint64_t ended_ = 0;
};

}  // namespace shardwire::verbs
