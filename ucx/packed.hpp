#pragma once

#include <cstdint>

#include "core/random.hpp"
#include "net/rpc/message.hpp"
#include "ucx/wire_generated.h"

namespace shardwire::ucx {

inline std::uint64_t checksum(const Bytes& bytes) {
  return mix_bytes(bytes.size(), bytes);
}

/// Adds the checksum to a UCX address or key.
inline wire::PackedT seal(const Bytes& bytes) {
  return {.bytes = bytes, .checksum = checksum(bytes)};
}

/// Refuses damaged bytes, on which UCX might abort.
inline Bytes unseal(const wire::PackedT* packed) {
  if (packed == nullptr || packed->bytes.empty() || packed->checksum != checksum(packed->bytes)) {
    invalid("a UCX address or key from the peer is damaged");
  }
  return packed->bytes;
}

}  // namespace shardwire::ucx
