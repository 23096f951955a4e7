#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/concurrency/thread_pool.hpp"
#include "core/immovable.hpp"
#include "transport/transport.hpp"
#include "verbs/devices/hardware.hpp"
#include "verbs/dialer.hpp"
#include "verbs/gpu_direct.hpp"
#include "verbs/port_history.hpp"
#include "verbs/queues/poller.hpp"

namespace shardwire::verbs {

/// Makes a transport's channels. Any number of threads may connect at once.
class Connector : Immovable {
 public:
  Connector(const Hardware& hardware, Poller& poller, GpuDirect& gpu_direct);

  /// Pairs each port with its likeliest partner, and opens one lane on one such rail. If two rails
  /// fail, it tries every pair of ports.
  std::shared_ptr<transport::Channel> connect(const transport::Remote& remote,
                                              const transport::Handshake& handshake,
                                              const Deadline& deadline);

 private:
  /// The pairs to try at once, and then those to try if they all fail, and so on.
  std::vector<std::vector<PortPair>> plan_tries(const Dialer& dialer,
                                                const std::vector<PortPair>& ranked);

  const Hardware* hardware_;
  Poller* poller_;
  GpuDirect* gpu_direct_;
  PortHistory history_;
  /// Spreads first lanes over the ports. It starts at random, so that holds at the owners too.
  std::atomic<std::uint64_t> turn_;
  ThreadPool openers_;
};

}  // namespace shardwire::verbs
