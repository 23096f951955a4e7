#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/concurrency/deadline.hpp"
#include "core/mapping.hpp"
#include "verbs/devices/hardware.hpp"
#include "verbs/handshake/wire.hpp"
#include "verbs/queues/lane.hpp"
#include "verbs/queues/memory.hpp"

namespace shardwire::verbs {

/// The published word that a reader READs to test a path. It holds the owner's id.
class ProbeTarget {
 public:
  ProbeTarget(const Hardware& hardware, std::uint64_t owner);

  [[nodiscard]] const RegionKeys& keys() const { return pinned_.remote_keys(); }

 private:
  std::shared_ptr<Mapping> page_;
  PinnedMemory pinned_;
};

/// Reads the owner's word on all `lanes` at once, and returns why each failed, if it did. A lane
/// that has not answered within `timeout` is abandoned.
std::vector<std::optional<std::string>> probe(const Hardware& hardware, const Answer& answer,
                                              std::span<const std::shared_ptr<Lane>> lanes,
                                              Seconds timeout, const Deadline& deadline);

}  // namespace shardwire::verbs
