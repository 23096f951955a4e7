#pragma once

#include <cstdint>
#include <string_view>

#include "core/limits.hpp"

namespace shardwire::verbs {

/// The most that a provider locks for one of our queues: 256 requests of 1 KiB.
inline constexpr std::int64_t kQueueBytes = 256 * kKiB;

/// Throws for a verbs call that had to lock up to `bytes` of memory and failed with errno `number`.
/// Where RLIMIT_MEMLOCK explains it, the error is LimitExceeded and says how to raise the limit.
[[noreturn]] void fail_pinning(std::string_view action, int number, std::int64_t bytes);

}  // namespace shardwire::verbs
