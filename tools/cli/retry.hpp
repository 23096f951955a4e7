#pragma once

#include <algorithm>
#include <optional>

#include "core/concurrency/deadline.hpp"
#include "core/fail.hpp"

namespace shardwire::tools {

/// Calls `attempt`, again and again for `patience` if there is any, for as long as it fails in a
/// way that a process which has yet to start would cure.
template <class Attempt>
auto retry_until_present(std::optional<Seconds> patience, const Attempt& attempt) {
  if (!patience) return attempt();
  constexpr Seconds kLongestPause{0.5};
  const Deadline deadline(*patience);
  for (Seconds pause{0.02};; pause = std::min(2 * pause, kLongestPause)) {
    try {
      return attempt();
    } catch (const Error& error) {
      const ErrorCode code = error.code();
      if (code != ErrorCode::PeerLost && code != ErrorCode::KeyNotFound &&
          code != ErrorCode::Incomplete) {
        throw;
      }
      deadline.sleep(pause);
      if (deadline.expired()) {
        fail(ErrorCode::Timeout, "timed out after {:g} s: {}", patience->count(), error.what());
      }
    }
  }
}

}  // namespace shardwire::tools
