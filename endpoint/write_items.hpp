#pragma once

#include <cstdint>
#include <vector>

#include "endpoint/messages_generated.h"
#include "transport/transport.hpp"

namespace shardwire::endpoint {

/// One copy of a delivery.
struct Parcel {
  transport::RegionId source = 0;
  std::uint64_t destination = 0;  ///< A descriptor's id. The copy counts from that region's start.
  StridedCopy copy;
};

void append_parcel(messages::DeliverT& request, const Parcel& parcel);
/// Refuses a malformed list. It does not check bounds.
std::vector<Parcel> parcels_of(const messages::DeliverT& request);

}  // namespace shardwire::endpoint
