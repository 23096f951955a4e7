#pragma once

#include "net/rpc/message.hpp"
#include "registry/codec.hpp"

namespace shardwire::registry {

/// The server's two steps as one.
inline Transaction decode_transaction(ByteSpan bytes) {
  return decode(net::verified<wire::Transaction>(bytes));
}

}  // namespace shardwire::registry
