#pragma once

#include <optional>

#include "core/concurrency/backoff.hpp"
#include "core/concurrency/deadline.hpp"
#include "core/fail.hpp"

namespace shardwire::tools {

/// Calls `attempt`, again and again for `timeout` if there is any, for as long as it fails in a
/// way that a process which has yet to start would cure.
template <class Attempt>
auto retry_until_present(std::optional<Seconds> timeout, const Attempt& attempt) {
  if (!timeout) return attempt();
  const Deadline deadline(*timeout);
  for (Backoff backoff(Seconds(0.02), Seconds(0.5));;) {
    try {
      return attempt();
    } catch (const Error& error) {
      const ErrorCode code = error.code();
      if (code != ErrorCode::PeerLost && code != ErrorCode::KeyNotFound &&
          code != ErrorCode::Incomplete) {
        throw;
      }
      deadline.sleep(backoff.next());
      if (deadline.expired()) {
        fail(ErrorCode::Timeout, "timed out after {:g} s: {}", timeout->count(), error.what());
      }
    }
  }
}

}  // namespace shardwire::tools
