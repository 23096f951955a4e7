#pragma once

#include <optional>
#include <string>

#include "backend/messages_generated.h"
#include "endpoint/endpoint.hpp"
#include "shardwire/report.hpp"

// A write that no NIC can do alone is a delivery: the writer asks the owner to read from it. So
// writes get every method and GPU path that reads have, and the owner checks and can stop them.
namespace shardwire::backend {

/// One copy of a delivery.
struct Parcel {
  transport::RegionId source = 0;
  std::uint64_t destination = 0;  ///< A descriptor's id. The copy counts from that region's start.
  StridedCopy copy;
};

void append_parcel(messages::DeliverT& request, const Parcel& parcel);
/// Refuses a malformed list. It does not check bounds.
std::vector<Parcel> parcels_of(const messages::DeliverT& request);

/// The reply for a delivery that ended with `report`, or with `error`.
Bytes encode_outcome(const Report& report, const std::optional<Error>& error = {});

/// Has `owner` take the parcels in `request`, of which there may be none, and then `notification`.
/// Unless it throws PeerLost, nothing lands afterwards.
Report deliver(endpoint::Endpoint& endpoint, const endpoint::PeerAddress& owner,
               messages::DeliverT& request, const std::optional<std::string>& notification,
               const Deadline& deadline);

}  // namespace shardwire::backend
