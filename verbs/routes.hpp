#pragma once

#include <chrono>
#include <future>
#include <map>
#include <thread>
#include <vector>

#include "core/immovable.hpp"
#include "verbs/handshake/pairing.hpp"
#include "verbs/queues/queue_pair.hpp"

namespace shardwire::verbs {

/// Asks the kernel which RoCE paths it can route. It blocks for a second on each address that does
/// not answer, so all are asked at once, on short-lived threads. Asking before the handshake also
/// spares the owner that wait.
class RouteChecks : Immovable {
 public:
  RouteChecks() = default;
  ~RouteChecks();

  /// Does nothing if that pair's check has been started.
  void start(const PortPair& pair, const Path& path);
  /// Whether every check started so far ends within `limit`.
  [[nodiscard]] bool end_within(std::chrono::milliseconds limit) const;
  /// Waits for a started check. Returns an errno, or 0 if there is a route.
  [[nodiscard]] int result(const PortPair& pair) const { return results_.at(pair).get(); }

 private:
  std::map<PortPair, std::shared_future<int>> results_;
  std::vector<std::thread> threads_;
};

}  // namespace shardwire::verbs
