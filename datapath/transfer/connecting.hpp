#pragma once

#include <exception>
#include <span>
#include <vector>

#include "datapath/transfer/peer_batch.hpp"

namespace shardwire::datapath {

/// Binds the batches of different owners side by side, since each takes several round trips and
/// may probe a port that reaches nobody. Each gets `limit`. Returns the failure of each; one that
/// has none may still be left for its own `bind`.
std::vector<std::exception_ptr> bind_side_by_side(std::span<PeerBatch* const> batches,
                                                  Seconds limit, const Deadline& deadline);

}  // namespace shardwire::datapath
