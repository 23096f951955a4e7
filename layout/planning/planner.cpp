#include "layout/planning/planner.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include "core/checked.hpp"
#include "core/random.hpp"
#include "core/text.hpp"
#include "layout/copies.hpp"
#include "layout/planning/coverage.hpp"
#include "layout/planning/merge.hpp"
#include "layout/planning/tiling.hpp"

namespace shardwire::layout {
namespace {

/// Finds boxes of the global tensor in the memory of a shard that holds them.
class Locator {
 public:
  Locator(const Shard& shard, const Shape& global_shape) : shard_(&shard), shape_(&global_shape) {
    const Selection& selection = shard.selection;
    if (shard.strides.size() != (selection.flat ? 1 : selection.intervals.size())) {
      invalid("the strides {} do not fit the slice {}", format_shape(shard.strides),
              to_string(selection));
    }
  }

  std::int64_t offset(Box box) {
    if (const auto& flat = shard_->selection.flat) {
      std::int64_t index = 0;
      for (std::size_t dim = 0; dim < box.size(); ++dim) {
        index = (index * (*shape_)[dim]) + box[dim].start;
      }
      return checked_add(shard_->offset, checked_multiply(index - flat->start, shard_->strides[0]));
    }
    std::int64_t bytes = shard_->offset;
    for (std::size_t dim = 0; dim < box.size(); ++dim) {
      bytes = checked_add(bytes,
                          checked_multiply(local_index(dim, box[dim].start), shard_->strides[dim]));
    }
    return bytes;
  }

  [[nodiscard]] std::int64_t stride(std::size_t dim) const {
    if (!shard_->selection.flat) return shard_->strides[dim];
    std::int64_t bytes = shard_->strides[0];
    for (const std::int64_t size : std::span(*shape_).subspan(dim + 1)) {
      bytes = checked_multiply(bytes, size);
    }
    return bytes;
  }

 private:
  std::int64_t local_index(std::size_t dim, std::int64_t index) {
    const std::vector<Interval>& intervals = shard_->selection.intervals[dim];
    if (index < intervals[0].stop) return index - intervals[0].start;
    interval_positions_.resize(shape_->size());
    Shape& positions = interval_positions_[dim];
    if (positions.empty()) {
      positions.push_back(0);
      for (const Interval& interval : intervals)
        positions.push_back(positions.back() + interval.size());
    }
    const auto interval = std::ranges::upper_bound(intervals, index, {}, &Interval::stop);
    return positions[interval - intervals.begin()] + (index - interval->start);
  }

  const Shard* shard_;
  const Shape* shape_;
  /// The local index at which each interval starts. Made on demand, as most dims have only one.
  std::vector<Shape> interval_positions_;
};

StridedCopy copy_box(Box box, std::int64_t element_size, Locator& source, Locator& destination) {
  StridedCopy copy{source.offset(box), destination.offset(box), element_size};
  for (std::size_t dim = box.size(); dim-- > 0;) {
    if (box[dim].size() == 1) continue;
    const StridedCopy::Loop loop{box[dim].size(), source.stride(dim), destination.stride(dim)};
    // Folding here, ahead of `simplify`, spares a contiguous box its allocation.
    if (loop.source_stride == copy.run_length && loop.destination_stride == copy.run_length) {
      copy.run_length = checked_multiply(copy.run_length, loop.count);
    } else {
      copy.loops.push_back(loop);
    }
  }
  return simplify(std::move(copy));
}

}  // namespace

std::vector<PlannedCopy> Planner::plan(const Shape& global_shape, std::int64_t element_size,
                                       const Shard& destination, std::span<const Source> sources) {
  return plan(global_shape, element_size, destination, sources, destination.selection, {});
}

std::vector<PlannedCopy> Planner::plan(const Shape& global_shape, std::int64_t element_size,
                                       const Shard& destination, std::span<const Source> sources,
                                       const Selection& wanted, const Choices& chose,
                                       std::int64_t tensors) {
  if (element_size < 1) invalid("an element cannot have {} bytes", element_size);
  Locator target(destination, global_shape);
  std::vector<Locator> locators;
  std::vector<Holding> holdings;
  locators.reserve(sources.size());
  holdings.reserve(sources.size());
  for (const Source& source : sources) {
    locators.emplace_back(*source.shard, global_shape);
    holdings.push_back({&source.shard->selection, source.distance});
    if (source.owner >= bytes_by_owner_.size()) bytes_by_owner_.resize(source.owner + 1);
  }

  // Staying with a source once it is in use lets its boxes merge into one copy.
  std::vector<bool> in_use(sources.size());
  const auto cost = [&](std::size_t index) {
    const std::size_t owner = sources[index].owner;
    return std::tuple(!in_use[index], bytes_by_owner_[owner], mix_bits(mix_bits(seed_) + owner),
                      index);
  };

  std::vector<PlannedCopy> copies;
  std::vector<Slice> gaps;
  const auto read_box = [&](Box box, std::span<const std::size_t> holders) {
    if (holders.empty()) {
      gaps.push_back(to_slice(box));
      return;
    }
    const std::size_t chosen = std::ranges::min(holders, {}, cost);
    in_use[chosen] = true;
    if (chose) chose(box, chosen);
    copies.push_back({chosen, copy_box(box, element_size, locators[chosen], target)});
    std::int64_t& load = bytes_by_owner_[sources[chosen].owner];
    load = checked_add(load, checked_multiply(total_bytes(copies.back().copy), tensors));
  };
  tile(global_shape, wanted, holdings, std::cref(read_box));

  if (!gaps.empty()) {
    fail(ErrorCode::Incomplete, "no shard holds {} of the shape {}",
         describe_gaps(join_neighbours(std::move(gaps)), global_shape), format_shape(global_shape));
  }
  merge_copies(copies);
  return copies;
}

}  // namespace shardwire::layout
