#include "layout/mesh.hpp"

#include <algorithm>
#include <optional>
#include <span>

#include "core/checked.hpp"
#include "core/limits.hpp"
#include "core/tensor/tensor.hpp"
#include "core/text.hpp"

namespace shardwire::layout {
namespace {

/// What one mesh dim does to one tensor dim.
struct Cut {
  std::int64_t parts;
  std::int64_t coordinate;
  std::int64_t split_factor;
};

using Cuts = std::vector<Cut>;

bool has_dim(std::size_t tensor_rank, std::int64_t dim) {
  const auto rank = static_cast<std::int64_t>(tensor_rank);
  return dim >= -rank && dim < rank;
}

std::int64_t count_ranks(const Shape& mesh, std::span<const Placement> placements) {
  if (mesh.empty() || mesh.size() > kMaxRank) {
    invalid("a mesh needs 1 to {} dims, not {}", kMaxRank, mesh.size());
  }
  if (placements.size() != mesh.size()) {
    invalid("the mesh {} needs one placement for each of its {} dims, not {}", format_shape(mesh),
            mesh.size(), placements.size());
  }
  std::int64_t ranks = 1;
  for (const std::int64_t size : mesh) {
    if (size < 1) invalid("the mesh {} has a size below 1", format_shape(mesh));
    if (size > kMaxWorldSize / ranks) {
      invalid("the mesh {} has more than {} ranks", format_shape(mesh), kMaxWorldSize);
    }
    ranks *= size;
  }
  return ranks;
}

void check_coordinate(const MeshSlice& slice) {
  const auto inside = [](std::int64_t at, std::int64_t size) { return at >= 0 && at < size; };
  if (!std::ranges::equal(slice.coordinate, slice.mesh, inside)) {
    invalid("the coordinate {} is not in the mesh {}", format_shape(slice.coordinate),
            format_shape(slice.mesh));
  }
}

/// The cuts of each tensor dim, in mesh order.
std::vector<Cuts> cuts_by_dim(const MeshSlice& slice, const Shape& global_shape) {
  std::vector<Cuts> cuts(global_shape.size());
  for (std::size_t axis = 0; axis < slice.mesh.size(); ++axis) {
    const Placement& placement = slice.placements[axis];
    if (placement.kind == Placement::Kind::Replicate) continue;
    if (!has_dim(global_shape.size(), placement.dim)) {
      invalid("the placement {} names a dim that the shape {} lacks", to_string(placement),
              format_shape(global_shape));
    }
    const std::int64_t factor =
        placement.kind == Placement::Kind::StridedShard ? placement.split_factor : 1;
    if (factor < 1) invalid("the placement {} has a split factor below 1", to_string(placement));
    const std::int64_t dim = placement.dim + (placement.dim < 0 ? std::ssize(global_shape) : 0);
    cuts[dim].push_back({slice.mesh[axis], slice.coordinate[axis], factor});
  }
  return cuts;
}

/// FSDP over tensor parallelism uses a split factor to say how many ways the dim was cut before.
/// If all factors can be read so, these are the plain cuts in the order they were made.
std::optional<std::vector<Cuts>> as_plain_cuts(const std::vector<Cuts>& cuts) {
  std::vector<Cuts> plain(cuts.size());
  for (std::size_t dim = 0; dim < cuts.size(); ++dim) {
    for (std::size_t i = cuts[dim].size(); i-- > 0;) {
      const Cut& cut = cuts[dim][i];
      auto position = plain[dim].begin();
      for (std::int64_t ways = 1; ways != cut.split_factor; ++position) {
        if (position == plain[dim].end()) return std::nullopt;
        ways *= position->parts;
      }
      plain[dim].insert(position, {cut.parts, cut.coordinate, 1});
    }
  }
  return plain;
}

/// The cut's piece of [0, length), as `torch.chunk` makes it: late ones are short or empty.
Interval chunk(std::int64_t length, const Cut& cut) {
  const std::int64_t size = divide_up(length, cut.parts);
  if (size == 0 || cut.coordinate > length / size) return {length, length};
  const std::int64_t start = cut.coordinate * size;
  return {start, start + std::min(size, length - start)};
}

void append(std::vector<Interval>& intervals, Interval interval) {
  if (interval.size() == 0) return;
  if (!intervals.empty() && intervals.back().stop == interval.start) {
    intervals.back().stop = interval.stop;
  } else {
    intervals.push_back(interval);
  }
}

/// The positions in a list of `length` that `cut` keeps.
std::vector<Interval> kept_positions(std::int64_t length, const Cut& cut) {
  std::vector<Interval> kept;
  if (length == 0) return kept;
  const std::int64_t group = divide_up(length, cut.split_factor);
  const std::int64_t full_groups = length / group;
  const std::int64_t tail = full_groups * group;
  const Interval piece = chunk(group, cut);
  if (piece.size() == group) {
    append(kept, {0, tail});
  } else if (piece.size() > 0) {
    if (full_groups > kMaxBoxesPerShard) {
      fail(ErrorCode::LimitExceeded, "the split factor {} makes {} boxes; a shard may have {}",
           cut.split_factor, full_groups, kMaxBoxesPerShard);
    }
    for (std::int64_t start = 0; start < tail; start += group) {
      append(kept, {start + piece.start, start + piece.stop});
    }
  }
  const Interval last = chunk(length - tail, cut);
  append(kept, {tail + last.start, tail + last.stop});
  return kept;
}

/// The indices at `positions` of the list that `held` spells out.
std::vector<Interval> indices_at(std::span<const Interval> held,
                                 std::span<const Interval> positions) {
  std::vector<Interval> indices;
  auto interval = held.begin();
  std::int64_t interval_position = 0;
  for (Interval wanted : positions) {
    while (wanted.size() > 0) {
      for (; wanted.start >= interval_position + interval->size(); ++interval)
        interval_position += interval->size();
      const std::int64_t start = interval->start + (wanted.start - interval_position);
      const std::int64_t size = std::min(wanted.size(), interval->stop - start);
      append(indices, {start, start + size});
      wanted.start += size;
    }
  }
  return indices;
}

}  // namespace

std::vector<std::vector<Interval>> mesh_intervals(const MeshSlice& slice,
                                                  const Shape& global_shape) {
  count_elements(global_shape);  // Refuses a malformed shape.
  count_ranks(slice.mesh, slice.placements);
  check_coordinate(slice);
  std::vector<Cuts> cuts = cuts_by_dim(slice, global_shape);
  if (auto plain = as_plain_cuts(cuts)) cuts = std::move(*plain);

  std::vector<std::vector<Interval>> intervals(global_shape.size());
  for (std::size_t dim = 0; dim < intervals.size(); ++dim) {
    append(intervals[dim], {0, global_shape[dim]});
    for (const Cut& cut : cuts[dim]) {
      intervals[dim] =
          indices_at(intervals[dim], kept_positions(count_indices(intervals[dim]), cut));
    }
  }
  return intervals;
}

std::int64_t MeshLayout::world_size() const {
  return count_ranks(mesh, placements);
}

MeshSlice MeshLayout::slice(std::int64_t rank, std::size_t tensor_rank) const {
  if (rank < 0 || rank >= world_size()) {
    invalid("rank {} is not among the {} ranks of the layout {}", rank, world_size(),
            to_string(*this));
  }
  MeshSlice held{mesh, placements, Shape(mesh.size())};
  for (std::size_t axis = mesh.size(); axis-- > 0;) {
    held.coordinate[axis] = rank % mesh[axis];
    rank /= mesh[axis];
    if (!has_dim(tensor_rank, placements[axis].dim)) held.placements[axis] = {};
  }
  return held;
}

}  // namespace shardwire::layout
