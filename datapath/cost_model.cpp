#include "datapath/cost_model.hpp"

#include <algorithm>
#include <limits>

#include "core/checked.hpp"
#include "datapath/reports.hpp"
#include "layout/copies.hpp"

namespace shardwire::datapath {
namespace {

using layout::Side;
using transport::LinkModel;

/// What crosses the link.
struct Load {
  std::int64_t bytes = 0;
  std::int64_t operations = 0;
  std::int64_t runs = 0;  ///< At the destination.
};

double cost_of(const Load& load, const LinkModel& link) {
  const auto times = [](std::int64_t count, std::int64_t each) {
    return static_cast<double>(count) * static_cast<double>(each);
  };
  return times(load.bytes, 1) + times(load.operations, link.operation_cost) +
         times(load.runs, link.scatter_cost);
}

Load direct_load(const StridedCopy& copy, const LinkModel& link) {
  const std::int64_t bytes = layout::total_bytes(copy);
  const std::int64_t stretch = layout::contiguous_length(copy, Side::Source);
  const std::int64_t each = divide_up(stretch / copy.run_length, link.scatter_entries);
  return {bytes, bytes / stretch * each, layout::count_runs(copy)};
}

Load span_load(const StridedCopy& copy, std::size_t depth) {
  std::int64_t spans = 1;
  std::int64_t extent = copy.run_length;
  for (std::size_t i = 0; i < copy.loops.size(); ++i) {
    const StridedCopy::Loop& loop = copy.loops[i];
    if (i + depth < copy.loops.size()) {
      spans *= loop.count;
    } else {
      extent += (loop.count - 1) * loop.source_stride;
    }
  }
  const std::int64_t operations = checked_multiply(spans, divide_up(extent, kSlotBytes));
  return {checked_multiply(spans, extent), operations, operations};
}

Load pack_load(const StridedCopy& copy, const LinkModel& link, bool staged) {
  if (!staged) return direct_load(layout::packed(copy, Side::Source, 0), link);
  return {layout::total_bytes(copy), 1, 1};
}

/// Follows a StepCutter through a batch by sizes alone, as if a copy could be cut at any byte.
class PieceCounter {
 public:
  PieceCounter(const transport::LinkModel& link, std::int64_t batch_bytes)
      : link_(&link), left_(batch_bytes) {}

  /// The pieces that the batch's next copy is cut into.
  std::int64_t cut(std::int64_t bytes) {
    std::int64_t pieces = 0;
    while (bytes > 0) {
      if (segments_ == 0 || segments_ == link_->job_segments ||
          is_nearly_full(filled_, capacity_)) {
        capacity_ = job_capacity(*link_, left_);
        filled_ = 0;
        segments_ = 0;
        // Full jobs of this size are counted at once, as a huge copy has billions.
        const std::int64_t steady = std::min(bytes - 1, left_ - (link_->window * capacity_));
        const std::int64_t full_jobs = std::max<std::int64_t>(steady / capacity_, 0);
        pieces += full_jobs;
        bytes -= full_jobs * capacity_;
        left_ -= full_jobs * capacity_;
      }
      const std::int64_t taken = std::min(bytes, capacity_ - filled_);
      bytes -= taken;
      left_ -= taken;
      filled_ += taken;
      ++segments_;
      ++pieces;
    }
    return pieces;
  }

 private:
  const transport::LinkModel* link_;
  std::int64_t left_;
  // Of the last job:
  std::int64_t capacity_ = 0;
  std::int64_t filled_ = 0;
  std::size_t segments_ = 0;
};

}  // namespace

// Each job costs a switch of threads, so small ones grow while there are enough for the window.
std::int64_t job_capacity(const transport::LinkModel& link, std::int64_t bytes_left) {
  constexpr std::int64_t kLargestGrown = 4 * kMiB;
  return std::max(link.job_bytes, std::min(bytes_left / link.window, kLargestGrown));
}

Route choose_route(const StridedCopy& copy, const LinkModel& link, Method wanted) {
  const std::int64_t useful = layout::total_bytes(copy);
  if (link.owner_gathers && wanted != Method::Span) {
    if (wanted != Method::Auto) return {.method = wanted};
    const std::int64_t stretch = layout::contiguous_length(copy, Side::Source);
    const bool scattered = stretch < std::min(useful, link.operation_cost);
    return {.method = scattered ? Method::Pack : Method::Direct};
  }
  if (!link.readable) wanted = Method::Pack;
  if (link.gpu_kernel) return {};
  if (wanted == Method::Direct || (wanted == Method::Auto && copy.loops.empty())) return {};

  Route best;
  double lowest = std::numeric_limits<double>::infinity();
  const auto consider = [&](const Route& route, double cost) {
    if ((wanted != Method::Auto && wanted != route.method) || cost >= lowest) return;
    best = route;
    lowest = cost;
  };
  const double staging = static_cast<double>(useful) * link.staging_cost;
  consider({}, cost_of(direct_load(copy, link), link));
  // Asked for by name, a span crosses at least the innermost gaps.
  for (std::size_t depth = std::min<std::size_t>(1, copy.loops.size()); depth <= copy.loops.size();
       ++depth) {
    consider({Method::Span, static_cast<std::uint8_t>(depth), true},
             cost_of(span_load(copy, depth), link) + staging);
  }
  const double packing = staging + static_cast<double>(link.round_trip_cost);
  consider({Method::Pack, 0, false}, cost_of(pack_load(copy, link, false), link) + packing);
  consider({Method::Pack, 0, true}, cost_of(pack_load(copy, link, true), link) + packing + staging);
  return best;
}

Traffic estimate_traffic(std::span<const StridedCopy> copies, const LinkModel& link,
                         Method wanted) {
  std::int64_t batch_bytes = 0;
  for (const StridedCopy& copy : copies)
    batch_bytes = checked_add(batch_bytes, layout::total_bytes(copy));
  PieceCounter unslotted(link, batch_bytes);
  Traffic total;
  std::int64_t slotted_bytes = 0;
  std::int64_t slot_ends = 0;
  for (const StridedCopy& copy : copies) {
    const Route route = choose_route(copy, link, wanted);
    const bool owner_slot = route.method == Method::Pack && !link.owner_gathers;
    Load load = route.method == Method::Span ? span_load(copy, route.span_depth)
                : owner_slot                 ? pack_load(copy, link, route.staged)
                                             : direct_load(copy, link);
    if (link.operation_cost == 0) load.operations = 1;
    const bool slotted = owner_slot || route.staged;
    const std::int64_t pieces =
        slotted ? divide_up(load.bytes, kSlotBytes) : unslotted.cut(load.bytes);
    load.operations = std::max(load.operations, pieces);
    if (slotted) slotted_bytes += load.bytes;
    slot_ends = std::max<std::int64_t>(slot_ends, (owner_slot ? 1 : 0) + (route.staged ? 1 : 0));
    accumulate(total, {.method = std::string(to_string(route.method)),
                       .useful_bytes = static_cast<std::uint64_t>(layout::total_bytes(copy)),
                       .wire_bytes = static_cast<std::uint64_t>(load.bytes),
                       .operations = static_cast<std::uint64_t>(load.operations)});
  }
  if (link.owner_gathers) {
    total.operations = divide_up(static_cast<std::int64_t>(total.wire_bytes), link.job_bytes);
  }
  total.staging_bytes = std::min(slotted_bytes, link.window * kSlotBytes) * slot_ends;
  if (total.method.empty()) total.method = "none";
  return total;
}

}  // namespace shardwire::datapath
