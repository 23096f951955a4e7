#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>

#include "layout/mesh.hpp"

namespace shardwire::tools::job {

/// The degrees of a job, as in "fsdp=64,tp=8,ep=16". Its ranks count row-major through
/// pp x dp x fsdp x tp. For routed experts the same ranks form pp x replicas x expert_fsdp x ep x
/// etp.
struct Parallelism {
  std::int64_t pp = 1;
  std::int64_t dp = 1;
  std::int64_t fsdp = 1;
  std::int64_t tp = 1;
  std::int64_t ep = 1;
  std::int64_t etp = 1;

  /// What the experts' ranks leave of FSDP's.
  [[nodiscard]] std::int64_t expert_fsdp() const { return fsdp == 1 ? 1 : fsdp * tp / (ep * etp); }
  [[nodiscard]] std::int64_t stage_size() const { return dp * fsdp * tp; }
  [[nodiscard]] std::int64_t world_size() const { return pp * stage_size(); }
};

/// One side of a job. A mesh treats all tensors alike, as `serve` and `get` do.
using Layout = std::variant<layout::MeshLayout, Parallelism>;

Layout parse_layout(std::string_view text);
std::string describe(const Layout& layout);
std::int64_t world_size(const Layout& layout);
/// Whether it goes by the model's layers, heads or experts.
bool needs_architecture(const Layout& layout);

}  // namespace shardwire::tools::job
