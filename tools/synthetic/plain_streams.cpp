#include "tools/synthetic/plain_streams.hpp"

#include <thread>
#include <vector>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "tools/cli/signals.hpp"

namespace shardwire::tools::bench {
namespace {

struct RangeRequest {
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

void serve_stream(const std::stop_token& stop, PlainSocket socket, const std::string& token,
                  std::span<const std::byte> memory) {
  try {
    const Deadline deadline = no_deadline(stop);
    socket.demand_token(token, deadline);
    while (true) {
      RangeRequest range;
      socket.receive(std::as_writable_bytes(std::span(&range, 1)), deadline);
      if (range.offset > memory.size() || range.size > memory.size() - range.offset) {
        invalid("a range lies outside the {} bytes on offer", memory.size());
      }
      socket.send(memory.subspan(range.offset, range.size), deadline);
    }
  } catch (const Error& error) {
    log(LogLevel::Debug, fmt::format("a plain stream ended: {}", error.what()));
  }
}

}  // namespace

void serve_ranges(PlainListener& listener, const std::string& token,
                  std::span<const std::byte> memory) {
  std::vector<std::jthread> streams;
  while (!stop_requested()) streams.emplace_back(serve_stream, listener.accept(), token, memory);
}

void read_range(PlainSocket& socket, std::uint64_t offset, std::span<std::byte> destination) {
  const Deadline deadline(kDefaultTimeout);
  const RangeRequest range{offset, destination.size()};
  socket.send(std::as_bytes(std::span(&range, 1)), deadline);
  socket.receive(destination, deadline);
}

}  // namespace shardwire::tools::bench
