#include "tools/synthetic/reshard.hpp"

#include "core/checked.hpp"
#include "core/tensor/tensor.hpp"
#include "core/text.hpp"
#include "layout/planning/planner.hpp"
#include "tools/cli/console.hpp"
#include "tools/cli/signals.hpp"

namespace shardwire::tools {

std::int64_t whole_bytes(const Reshard& reshard) {
  return checked_multiply(count_bytes(reshard.shape, reshard.dtype), reshard.tensors);
}

std::string to_string(const Reshard& reshard) {
  return fmt::format("{} of {} {} ({}), from {} to rank {} of {}",
                     counted(reshard.tensors, "tensor"), to_string(reshard.dtype),
                     format_shape(reshard.shape), format_bytes(whole_bytes(reshard)),
                     to_string(reshard.from), reshard.rank, to_string(reshard.to));
}

void for_each_copy(const Reshard& reshard, const CopyVisitor& visit) {
  const auto unit = static_cast<std::int64_t>(element_size(reshard.dtype));
  const auto shard_of = [&](const layout::MeshLayout& mesh, std::int64_t rank) {
    layout::Shard shard{layout::select(mesh.slice(rank, reshard.shape.size()), reshard.shape)};
    shard.strides = dense_strides(local_shape(shard.selection), unit);
    return shard;
  };
  const layout::Shard wanted = shard_of(reshard.to, reshard.rank);
  std::vector<layout::Shard> held(reshard.from.world_size());
  std::vector<layout::Source> sources;
  for (std::size_t rank = 0; rank < held.size(); ++rank) {
    held[rank] = shard_of(reshard.from, rank);
    sources.push_back({.shard = &held[rank], .owner = rank});
  }

  // Equal tensors still differ in their plans, since the planner spreads them over replicas.
  layout::Planner planner;
  for (std::int64_t tensor = 0; tensor < reshard.tensors; ++tensor) {
    throw_if_stop_requested();
    for (const auto& planned : planner.plan(reshard.shape, unit, wanted, sources)) {
      visit(tensor, planned.source, planned.copy);
    }
  }
}

}  // namespace shardwire::tools
