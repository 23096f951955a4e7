// The input is tried as a whole descriptor, and then as the body of one whose checksum is right.

#include "endpoint/descriptor.hpp"
#include "net/address.hpp"
#include "tests/fuzz/fuzzing.hpp"

namespace shardwire::fuzz {
namespace {

void try_descriptor(std::string_view bytes) {
  const auto descriptor = accepted([&] { return endpoint::parse_descriptor(bytes); });
  if (!descriptor) return;
  require(descriptor->offset >= 0 && descriptor->size >= 0 &&
              descriptor->size <= INT64_MAX - descriptor->offset,
          "the region's bytes have offsets");
  require(descriptor->word_offset >= 0 && descriptor->word_offset <= INT64_MAX - 8,
          "the word's bytes have offsets");
  const net::HostPort owner = net::HostPort::parse(descriptor->address);
  require(owner.host.find('\0') == std::string::npos, "the resolver gets the whole host name");

  std::string again = encode_descriptor(*descriptor);
  require(encode_descriptor(endpoint::parse_descriptor(again)) == again, "it round-trips");
  again[descriptor->id % again.size()] ^= static_cast<char>(1U << (descriptor->region % 8));
  require(!accepted([&] { return endpoint::parse_descriptor(again); }), "a flipped bit shows");
}

}  // namespace
}  // namespace shardwire::fuzz

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  shardwire::fuzz::try_descriptor(shardwire::fuzz::as_text(data, size));
  shardwire::fuzz::try_descriptor(shardwire::endpoint::wrap_descriptor({data, size}));
  return 0;
}
