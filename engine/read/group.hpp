#pragma once

#include <cstdint>
#include <exception>
#include <vector>

#include "core/concurrency/deadline.hpp"
#include "engine/records/share_view.hpp"
#include "shardwire/client.hpp"
#include "shardwire/error.hpp"

namespace shardwire::engine {

/// Where one rank of a group stands. Its run is None while it has none.
struct Vote : RunVersion {
  bool ready = false;

  [[nodiscard]] const RunVersion& wanted() const { return *this; }
  [[nodiscard]] bool same_start(const RunVersion& other) const {
    return completed_at == other.completed_at && run == other.run;
  }
};

/// The ranks that pull together. With no collective, this rank alone.
///
/// A rank that runs out of time leaves its collective pending, which the others may still match. So
/// each vote says which step of a pull it belongs to, and steps of different pulls never combine.
class Group {
 public:
  enum class Step : std::uint8_t { Start, Round, End, Leaving };

  Group() = default;
  explicit Group(const PullOptions& options);

  [[nodiscard]] bool is_alone() const { return !all_gather_; }

  /// Returns every rank's vote. If any rank brings a failure, all throw: that rank its own, and the
  /// others an error with its code that names it.
  std::vector<Vote> exchange(Step step, const Vote& vote, const std::exception_ptr& failure,
                             const Deadline& deadline) const;
  /// Fails the others' pull, for a rank that cannot even begin its own.
  void abstain(ErrorCode code) const;

 private:
  AsyncAllGather all_gather_;
};

}  // namespace shardwire::engine
