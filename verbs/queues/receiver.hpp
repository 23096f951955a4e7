#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "core/mapping.hpp"
#include "transport/transport.hpp"
#include "verbs/queues/memory.hpp"
#include "verbs/queues/poller.hpp"
#include "verbs/queues/queue_pair.hpp"

namespace shardwire::verbs {

class Receiver;

/// Hands the messages of all of an owner's receivers to one handler. Any thread may call it.
class ReceiverSet : Immovable {
 public:
  [[nodiscard]] Hold open(transport::MessageHandler handler);
  [[nodiscard]] bool is_open();
  /// Handles every message that has arrived.
  void poll();

 private:
  friend Receiver;

  std::mutex mutex_;
  transport::MessageHandler handler_;
  std::vector<Receiver*> receivers_;
};

/// An owner's queue pair that also takes SENDs. While all its buffers are full, the sender's NIC
/// tries again.
class Receiver final : public Poller::Watcher {
 public:
  static std::shared_ptr<Receiver> create(Poller& poller, ReceiverSet& set,
                                          const Hardware& hardware, const Path& path,
                                          const QueueEnd& reader);
  Receiver(ReceiverSet& set, const Hardware& hardware, const Path& path, const QueueEnd& reader);
  ~Receiver() override;

  [[nodiscard]] const QueueEnd& end() const { return pair_.end(); }

  [[nodiscard]] const Device& device() const override { return *device_; }
  void on_completions() override;
  void on_alarm() override {}
  void on_fatal_event(ibv_event_type /*event*/) override { pair_.flush(); }

 private:
  friend ReceiverSet;

  /// Needs the set's lock.
  void take_messages();
  /// Returns an errno, or 0.
  int post_buffer(std::uint64_t index);

  ReceiverSet* set_;
  const Device* device_;
  std::uint32_t depth_;
  std::shared_ptr<Mapping> buffers_;
  PinnedMemory pinned_;
  std::span<const Chunk> keys_;
  Handle<ibv_cq> completions_;
  QueuePair pair_;
};

}  // namespace shardwire::verbs
