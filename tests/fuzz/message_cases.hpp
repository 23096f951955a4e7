#pragma once

#include "net/rpc/message.hpp"
#include "tests/fuzz/fuzzing.hpp"

// A case of the message target is named as its seeds in seeds/message.
namespace shardwire::fuzz {

/// Aligned, and with nothing after it, as a connection hands a body over.
inline Bytes body_of(std::string_view input) {
  return {input.begin(), input.end()};
}

template <class Message>
std::optional<Message> unpacked(std::string_view input) {
  return accepted([&] { return net::decode<Message>(body_of(input)); });
}

/// For a table that only generated code reads.
template <class Message>
void try_unpacking(std::string_view input) {
  unpacked<Message>(input);
}

/// What `decode` accepts must be written so that it is accepted again, as the same.
template <class Decode, class Encode>
auto round_tripped(std::string_view input, const Decode& decode, const Encode& encode) {
  auto message = accepted([&] { return decode(body_of(input)); });
  if (message) {
    const Bytes written = encode(*message);
    require(encode(decode(written)) == written, "a message round-trips");
  }
  return message;
}

Cases connection_cases();
Cases transport_cases();
Cases registry_cases();

}  // namespace shardwire::fuzz
