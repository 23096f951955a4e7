#pragma once

#include <functional>

#include "core/fail.hpp"
#include "datapath/transfer/peer_batch.hpp"

namespace shardwire::datapath {

/// Lets a transfer go on without a batch whose owner has failed, or has fallen silent.
struct Triage {
  Seconds silence_limit{};
  /// Whether to do without the batch. If not, a failure ends the transfer, and a silence, which
  /// comes as a Timeout, is sat out.
  std::function<bool(const PeerBatch&, const Error&)> drops;

  [[nodiscard]] Error silence_of(const PeerAddress& owner) const {
    return make_error(ErrorCode::Timeout, "the volume at {} was silent for {:g} s", owner.address,
                      silence_limit.count());
  }

  /// Runs a step that waits for the batch's owner, and may be repeated. False if it drops the
  /// batch.
  bool survives(const PeerBatch& batch, const Deadline& deadline,
                const std::function<void(const Deadline&)>& step) const {
    for (bool patient = !drops;; patient = true) {
      try {
        step(patient ? deadline : deadline.within(silence_limit));
        return true;
      } catch (const Error& error) {
        const bool silent = error.code() == ErrorCode::Timeout;
        if (!drops || (silent && (patient || deadline.expired()))) throw;
        if (drops(batch, silent ? silence_of(batch.owner()) : error)) return false;
        if (!silent) throw;
      }
    }
  }
};

}  // namespace shardwire::datapath
