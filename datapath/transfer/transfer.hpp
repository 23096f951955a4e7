#pragma once

#include <functional>
#include <span>

#include "datapath/transfer/peer_batch.hpp"
#include "datapath/transfer/triage.hpp"
#include "shardwire/report.hpp"

namespace shardwire::datapath {

using Progress = std::function<void(std::uint64_t done, std::uint64_t total)>;

/// Runs the batches side by side, driven by this thread. However it ends, nothing writes to their
/// destinations afterwards. A batch whose link fails is bound anew and read again, a few times.
Report transfer(DataPath& data_path, std::span<PeerBatch* const> batches, const Deadline& deadline,
                const Progress& progress = {}, const Triage& triage = {});

}  // namespace shardwire::datapath
