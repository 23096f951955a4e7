#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/records/share_view.hpp"

namespace shardwire::engine {

/// The version that some destinations last held in full, from which a delta can start.
///
/// It is only a guess, since the caller may have changed them. The read checks every byte.
class BaseVersion {
 public:
  void note(const RunVersion& run_version, std::span<const Part> parts);
  /// None if it is of another run than `wanted`, or if most of a few samples have changed. After a
  /// sleep, for one, a plain read is quicker than finding out step by step.
  [[nodiscard]] std::optional<std::uint64_t> for_read_of(const RunVersion& wanted,
                                                         std::span<const Part> parts) const;

 private:
  std::optional<RunVersion> run_version_;
  std::vector<std::uint64_t> samples_;
};

}  // namespace shardwire::engine
