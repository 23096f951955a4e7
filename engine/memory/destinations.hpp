#pragma once

#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "datapath/transfer/read_list.hpp"
#include "engine/memory/staged_parts.hpp"
#include "engine/memory/views.hpp"
#include "engine/records/located.hpp"

namespace shardwire::engine {

/// Refuses destinations that overlap, themselves or each other, unless they are the same view.
/// For each destination, it returns the first that is.
std::vector<std::size_t> check_destinations(std::span<const Request> requests);

/// The registered memory that some requests fill. It does not depend on which volumes supply it, so
/// it outlasts plans.
class Destinations : Immovable {
 public:
  struct Target {
    std::string key;
    std::optional<TensorType> type;  ///< None for a key with no source.
    Value value;
    layout::Shard shard;                       ///< Its offset counts from the region.
    std::shared_ptr<datapath::Region> region;  ///< None if there is nothing to fill.
    std::size_t alias_of = 0;                  ///< The first target that is the same view.
  };

  /// `located[i]` is where `requests[i]` lies; one with no locations is left out. Refuses a request
  /// that does not fit its source. Those that are kept for later calls need a new `watch`.
  /// The parts of `staged` may take turns in the same memory, and it tells them from ties.
  Destinations(datapath::DataPath& data_path, std::span<const Request> requests,
               std::span<const Located> located, std::shared_ptr<datapath::RemapWatch> watch = {},
               const StagedParts* staged = nullptr);

  /// In the order of the requests.
  [[nodiscard]] const std::vector<Target>& targets() const { return targets_; }
  /// Where each starts.
  [[nodiscard]] const auto& starts() const { return starts_; }
  /// What filling one target moves: nothing, if it aliases one that is filled.
  [[nodiscard]] std::int64_t bytes_of(std::size_t target) const;
  [[nodiscard]] std::int64_t total_bytes() const { return total_bytes_; }

  /// Refuses one that has been freed since it was given.
  void check_in_place() const;
  /// Does that, and counts a write to each.
  void begin_write() const;

  [[nodiscard]] bool are_kept() const { return watch_ != nullptr; }
  /// Whether the keys still have the types that these were made for.
  [[nodiscard]] bool fit(std::span<const Located> located) const;
  /// Whether one may have been freed or remapped since.
  [[nodiscard]] bool is_stale() const;

 private:
  std::vector<Target> targets_;
  std::shared_ptr<const std::vector<datapath::Destination>> starts_;
  std::vector<std::pair<Tracking, std::size_t>> tracked_;  ///< With the target.
  std::int64_t total_bytes_ = 0;
  std::set<std::shared_ptr<datapath::Region>> gpu_regions_;
  std::shared_ptr<datapath::RemapWatch> watch_;
};

}  // namespace shardwire::engine
