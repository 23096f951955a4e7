#pragma once

#include <cstdint>

#include "core/bytes.hpp"
#include "core/fail.hpp"

// Numbers in as few bytes as they need (LEB128), for lists with an item for each shard.
namespace shardwire {

inline void append_varint(Bytes& bytes, std::uint64_t number) {
  for (; number >= 0x80; number >>= 7U) bytes.push_back(static_cast<std::uint8_t>(number | 0x80U));
  bytes.push_back(static_cast<std::uint8_t>(number));
}

/// Takes one off the front of `bytes`.
inline std::uint64_t take_varint(ByteSpan& bytes) {
  std::uint64_t number = 0;
  for (unsigned shift = 0; shift < 64 && !bytes.empty(); shift += 7) {
    const std::uint64_t byte = bytes.front();
    bytes = bytes.subspan(1);
    number |= (byte & 0x7fU) << shift;
    if (byte < 0x80) return number;
  }
  invalid("a list of numbers is cut short");
}

/// `to` as its distance from `from`, which is short in either direction if they are close.
inline void append_difference(Bytes& bytes, std::uint64_t from, std::uint64_t to) {
  const std::uint64_t difference = to - from;
  append_varint(bytes, (difference << 1U) ^ (0 - (difference >> 63U)));
}

inline std::uint64_t take_difference(ByteSpan& bytes, std::uint64_t from) {
  const std::uint64_t number = take_varint(bytes);
  return from + ((number >> 1U) ^ (0 - (number & 1U)));
}

}  // namespace shardwire
