#include "core/random.hpp"

#include <sys/random.h>

#include <array>
#include <bit>

#include "core/fail.hpp"

namespace shardwire {

void fill_random(std::span<std::uint8_t> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::getrandom(bytes.data(), bytes.size(), 0);
    if (count < 0 && errno != EINTR) fail_system("get random bytes");
    if (count > 0) bytes = bytes.subspan(count);
  }
}

std::uint64_t random_id() {
  std::array<std::uint8_t, sizeof(std::uint64_t)> bytes{};
  fill_random(bytes);
  return std::bit_cast<std::uint64_t>(bytes) | 1U;
}

}  // namespace shardwire
