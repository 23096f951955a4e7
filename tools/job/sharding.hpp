#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "layout/selection.hpp"
#include "tools/job/model_config.hpp"
#include "tools/job/parallelism.hpp"
#include "tools/job/tensor_role.hpp"

namespace shardwire::tools::job {

using Ranks = std::vector<std::int64_t>;

/// What each rank of a layout holds of a model's tensors.
class Sharding {
 public:
  /// With a tensor's shape, this settles what every rank holds of it.
  struct Rule {
    Split split;
    Experts experts = Experts::None;
    std::int64_t ep_rank = 0;  ///< Of one expert.
    std::int64_t stage = 0;
    bool in_last_stage_too = false;

    auto operator<=>(const Rule&) const = default;
  };

  /// Refuses degrees that the model cannot be divided by. `model` is unused unless the layout
  /// `needs_architecture`.
  explicit Sharding(Layout layout, const Architecture& model = {});

  [[nodiscard]] std::int64_t world_size() const { return job::world_size(layout_); }
  [[nodiscard]] Rule rule_for(const TensorSpec& tensor) const;
  /// None if the rank holds no element.
  [[nodiscard]] std::optional<layout::Selection> held_by(std::int64_t rank, const Rule& rule,
                                                         const TensorSpec& tensor) const;
  /// All ranks, in sets that hold the same of every tensor.
  [[nodiscard]] std::vector<Ranks> replica_sets() const;

 private:
  Layout layout_;
  Architecture model_;
};

}  // namespace shardwire::tools::job
