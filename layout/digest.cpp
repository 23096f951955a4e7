#include <bit>
#include <cstring>

#include "core/random.hpp"
#include "layout/host_copy.hpp"
#include "layout/run_cursor.hpp"

// The digest is the sum of the destination's aligned 32-bit words, each times a hash of its index.
// A word is the sum of its shifted bytes, so a cut may fall anywhere.

namespace shardwire::layout {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::uint64_t kWordBytes = sizeof(std::uint32_t);

/// Odd, so that no change to a single word can cancel out.
std::uint64_t weight(std::uint64_t offset) {
  return mix_bits((offset / kWordBytes) + 1) | 1U;
}

std::uint64_t digest_byte(std::byte value, std::uint64_t offset) {
  return (std::to_integer<std::uint64_t>(value) << (8 * (offset % kWordBytes))) * weight(offset);
}

std::uint64_t digest_run(const std::byte* bytes, std::uint64_t length, std::uint64_t offset) {
  std::uint64_t sum = 0;
  std::uint64_t done = 0;
  for (; done < length && (offset + done) % kWordBytes != 0; ++done) {
    sum += digest_byte(bytes[done], offset + done);
  }
  for (; done + kWordBytes <= length; done += kWordBytes) {
    std::uint32_t word = 0;
    std::memcpy(&word, bytes + done, kWordBytes);
    sum += word * weight(offset + done);
  }
  for (; done < length; ++done) sum += digest_byte(bytes[done], offset + done);
  return sum;
}

}  // namespace

std::uint64_t digest_on_host(const StridedCopy& copy, const std::byte* source) {
  std::uint64_t sum = 0;
  for (RunCursor run(copy); !run.done(); run.advance(run.length())) {
    sum += digest_run(source + run.source_offset(), run.length(), run.destination_offset());
  }
  return sum;
}

}  // namespace shardwire::layout
