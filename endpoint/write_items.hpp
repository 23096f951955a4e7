#pragma once

#include <cstdint>
#include <vector>

#include "endpoint/messages_generated.h"
#include "transport/transport.hpp"

namespace shardwire::endpoint {

/// One copy of an assisted write.
struct WriteItem {
  transport::RegionId source = 0;
  std::uint64_t destination = 0;  ///< A descriptor's id. The copy counts from that region's start.
  StridedCopy copy;
};

void append_item(messages::AssistedWriteT& request, const WriteItem& item);
/// Refuses a malformed list. It does not check bounds.
std::vector<WriteItem> items_of(const messages::AssistedWriteT& request);

}  // namespace shardwire::endpoint
