#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "net/rpc/message.hpp"
#include "transport/region_table.hpp"

namespace shardwire::transport {

/// Adds the source side of `copy` to a request.
void append_copy(wire::CopyListT& list, RegionId region, const StridedCopy& copy);

/// A peer's request, checked against the owner's regions. Its contiguous runs lie back to back at
/// the destination.
struct RequestedCopies {
  std::vector<std::shared_ptr<PublishedRegion>> regions;
  std::vector<StridedCopy> copies;  ///< One for each of `regions`.
  std::int64_t bytes = 0;
};

/// Refuses a request that is malformed, reaches outside a region, or asks for over `max_bytes`.
RequestedCopies check_request(const wire::CopyListT& list, const RegionTable& table,
                              std::int64_t max_bytes);

}  // namespace shardwire::transport
