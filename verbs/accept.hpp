#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "core/immovable.hpp"
#include "transport/transport.hpp"
#include "verbs/devices/hardware.hpp"
#include "verbs/gpu_direct.hpp"
#include "verbs/handshake/wire.hpp"
#include "verbs/queues/receiver.hpp"

namespace shardwire::verbs {

/// The owner's half of the handshake. Any thread may call it.
class Acceptor : Immovable {
 public:
  /// `probe` is this transport's ProbeTarget.
  Acceptor(const Hardware& hardware, Poller& poller, ReceiverSet& receivers, GpuDirect& gpu_direct,
           RegionKeys probe)
      : hardware_(&hardware),
        poller_(&poller),
        receivers_(&receivers),
        gpu_direct_(&gpu_direct),
        probe_(std::move(probe)) {}

  /// Connects a queue pair for each that is offered. From then on the devices serve the reader by
  /// themselves. Every offer for one channel returns the same state.
  transport::Accepted accept(const Offer& offer);

 private:
  struct Served;

  std::shared_ptr<Served> find_or_add(std::uint64_t channel);
  /// Fills in the reply, and returns what keeps the queue pair.
  Hold serve(const Path& path, const QueueEnd& reader, bool takes_messages, QueueReply& reply);

  const Hardware* hardware_;
  Poller* poller_;
  ReceiverSet* receivers_;
  GpuDirect* gpu_direct_;
  RegionKeys probe_;
  std::mutex mutex_;
  std::unordered_map<std::uint64_t, std::weak_ptr<Served>> channels_;
};

}  // namespace shardwire::verbs
