#pragma once

#include <functional>
#include <span>

#include "datapath/transfer/peer_batch.hpp"
#include "shardwire/report.hpp"

namespace shardwire::datapath {

using Progress = std::function<void(std::uint64_t done, std::uint64_t total)>;

/// Lets a transfer go on without a batch whose owner has failed, or has fallen silent.
struct Failover {
  Seconds silence_limit = Seconds::max();
  /// Whether the caller gets the batch's bytes elsewhere. If not, a failure ends the transfer, and
  /// a silent owner is waited for.
  std::function<bool(const PeerBatch&, const SourceFailure&)> replaces;
};

/// Runs the batches side by side, driven by this thread. However it ends, nothing writes to their
/// destinations afterwards. A batch whose link fails is bound anew and read again, a few times.
Report transfer(DataPath& data_path, std::span<PeerBatch* const> batches, const Deadline& deadline,
                const Progress& on_progress = {}, const Failover& failover = {});

/// Only the first step of that, which is the one that needs the owner's CPU.
void connect(DataPath& data_path, std::span<PeerBatch* const> batches, const Deadline& deadline,
             const Failover& failover);

}  // namespace shardwire::datapath
