#pragma once

#include <chrono>
#include <cstdint>

namespace shardwire::registry {

/// Where an empty store's revisions start. No registry makes a change every microsecond, so this is
/// above all that an earlier one has reached.
inline std::uint64_t first_revision() {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::microseconds>(now).count();
}

}  // namespace shardwire::registry
