#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "datapath/delta/changes.hpp"
#include "engine/memory/snapshots.hpp"

namespace shardwire::engine {

/// The size of an element of `dtype`, as marks count it.
std::int64_t marked_unit(DType dtype);

/// Has each round of snapshots compared with the last. All rounds list the same tensors.
class ChangeTracker {
 public:
  /// Gives the snapshots their marks. If `finish` does not follow, the next round is a first one.
  void begin(std::span<Snapshot> snapshots);
  /// Once they have been taken.
  std::shared_ptr<const datapath::Changes> finish(std::uint64_t version);

 private:
  std::optional<std::uint64_t> version_;  ///< Of the last round, if it has finished.
  std::vector<const std::byte*> destinations_;
  std::shared_ptr<const datapath::Changes> changes_;
  /// Kernels mark in their own memory, which is cleared as it is fetched.
  std::map<Device, std::shared_ptr<std::byte>> on_gpus_;
};

}  // namespace shardwire::engine
