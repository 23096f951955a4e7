#include "endpoint/stream/stream.hpp"

#include <algorithm>
#include <chrono>

namespace shardwire::endpoint {

void skip_bytes(Pieces& pieces, std::size_t bytes) {
  while (!pieces.empty() && pieces.front().iov_len <= bytes) {
    bytes -= pieces.front().iov_len;
    pieces = pieces.subspan(1);
  }
  if (pieces.empty()) return;
  pieces.front().iov_base = static_cast<std::byte*>(pieces.front().iov_base) + bytes;
  pieces.front().iov_len -= bytes;
}

void sleep_on(std::span<pollfd> files, Clock::duration limit) {
  limit = std::max(limit, Clock::duration::zero());
  const auto seconds = std::chrono::floor<std::chrono::seconds>(limit);
  const timespec time{seconds.count(), std::chrono::nanoseconds(limit - seconds).count()};
  ::ppoll(files.data(), files.size(), limit == Clock::duration::max() ? nullptr : &time, nullptr);
}

}  // namespace shardwire::endpoint
