#pragma once

#include "net/wire_generated.h"
#include "registry/directory.hpp"

namespace shardwire::registry {

Bytes encode(const Transaction& transaction, const wire::PresenceT* presence = nullptr);
Bytes encode(const Result& result, bool resumed = false);
Transaction decode(const wire::Transaction& message);
Result decode_result(ByteSpan bytes);

}  // namespace shardwire::registry
