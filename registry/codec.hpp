#pragma once

#include "registry/directory.hpp"

namespace shardwire::registry {

Bytes encode(const Transaction& transaction);
Bytes encode(const Result& result);
Transaction decode_transaction(ByteSpan bytes);
Result decode_result(ByteSpan bytes);

}  // namespace shardwire::registry
