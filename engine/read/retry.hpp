#pragma once

#include <functional>
#include <optional>

#include "core/concurrency/backoff.hpp"
#include "core/concurrency/deadline.hpp"
#include "core/fail.hpp"
#include "core/log.hpp"

namespace shardwire::engine {

/// The loop in which a read turns to other sources, whether it is leasing or moving bytes.
///
/// Each `attempt` plans with what is then known of the sources. It returns nothing if it is done,
/// returns the cause if a new plan could do better, and throws if none could.
inline void retry_with_other_sources(const Deadline& deadline,
                                     const std::function<std::optional<Error>()>& attempt) {
  Backoff backoff(Seconds(0.001), Seconds(0.1));
  while (const std::optional<Error> cause = attempt()) {
    const std::string activity = fmt::format("planning again after: {}", cause->what());
    log(LogLevel::Debug, activity);
    deadline.sleep(backoff.next());
    deadline.check(activity);
  }
}

}  // namespace shardwire::engine
