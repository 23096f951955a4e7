#pragma once

#include <cstdint>
#include <string_view>

// This machine's memory and caches, which size a benchmark and limit what a command holds.
namespace shardwire::tools {

std::int64_t installed_memory();
/// Throws LimitExceeded if `users` need more memory than this machine has.
void check_memory_fits(std::int64_t needed, std::string_view users);
/// The last-level caches of all processors together, or 0 if the system does not say.
std::int64_t cache_bytes();

}  // namespace shardwire::tools
