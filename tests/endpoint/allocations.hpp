#pragma once

#include <cstdint>
#include <optional>

namespace shardwire::test {

/// How often this thread has called operator new. None under a sanitizer, which has its own.
std::optional<std::uint64_t> allocations_of_this_thread();

}  // namespace shardwire::test
