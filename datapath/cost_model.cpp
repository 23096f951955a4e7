#include "datapath/cost_model.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <utility>

#include "core/checked.hpp"
#include "datapath/reports.hpp"
#include "layout/copies.hpp"

namespace shardwire::datapath {
namespace {

using layout::Side;
using transport::LinkModel;

/// Of handing a transport one more copy, as opposed to one more turn of a loop.
constexpr double kSegmentCost = 512;

/// What crosses the link. Copies that lie back to back in a slot share operations.
struct Load {
  std::int64_t bytes = 0;
  double operations = 0;
  std::int64_t runs = 0;  ///< At the destination.
};

double real(std::int64_t number) {
  return static_cast<double>(number);
}

Load direct_load(const StridedCopy& copy, const LinkModel& link) {
  const std::int64_t bytes = layout::total_bytes(copy);
  const std::int64_t stretch = layout::contiguous_length(copy, Side::Source);
  const std::int64_t each = divide_up(stretch / copy.run_length, link.scatter_entries);
  return {bytes, real(bytes / stretch * each), layout::count_runs(copy)};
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
  return {checked_multiply(spans, extent), real(operations), operations};
}

Load load_of(const StridedCopy& copy, const Route& route, const LinkModel& link) {
  if (route.method == Method::Span) return span_load(copy, route.span_depth);
  if (!route.owner_slot) return direct_load(copy, link);
  const std::int64_t bytes = layout::total_bytes(copy);
  if (route.staged) return {bytes};
  const std::int64_t runs = bytes / layout::contiguous_length(copy, Side::Destination);
  return {bytes, real(runs) / real(link.scatter_entries), runs};
}

/// Less the round trip to the owner.
double cost_of(const StridedCopy& copy, const Route& route, const LinkModel& link) {
  const Load load = load_of(copy, route, link);
  const std::int64_t useful = layout::total_bytes(copy);
  const int stagings = (route.staged ? 1 : 0) + (route.owner_slot ? 1 : 0);
  return (real(std::max<std::int64_t>(load.bytes - useful, 0)) * link.spare_cost) +
         real(std::min(load.bytes, useful)) + (load.operations * real(link.operation_cost)) +
         (real(load.runs) * real(link.scatter_cost)) +
         (real(useful) * link.staging_cost * stagings) +
         (route.owner_slot && !route.staged ? kSegmentCost : 0);
}

/// The best route without the owner's staging, the best with it, and how much less that costs.
struct Options {
  Route one_sided;
  Route packed;
  double saving = 0;
};

constexpr double kForced = std::numeric_limits<double>::infinity();
constexpr Route kPacked{.method = Method::Pack, .owner_slot = true};
constexpr Route kPackedAndStaged{.method = Method::Pack, .staged = true, .owner_slot = true};

/// Such a link gathers within a copy at no charge. Only tiny copies gain from a slot.
Options options_with_gathering(const StridedCopy& copy, const LinkModel& link, Method wanted) {
  if (wanted != Method::Auto) return {{.method = wanted}};
  const std::int64_t useful = layout::total_bytes(copy);
  const std::int64_t stretch = layout::contiguous_length(copy, Side::Source);
  const bool scattered = stretch < std::min(useful, link.operation_cost);
  return {{.method = scattered ? Method::Pack : Method::Direct},
          kPackedAndStaged,
          real(link.operation_cost) - (2 * real(useful) * link.staging_cost)};
}

Options options_for(const StridedCopy& copy, const LinkModel& link, Method wanted) {
  const auto cost = [&](const Route& route) { return cost_of(copy, route, link); };
  if (link.owner_gathers && wanted != Method::Span) {
    return link.readable ? options_with_gathering(copy, link, wanted)
                         : Options{{}, kPackedAndStaged, kForced};
  }
  if (link.readable && (wanted == Method::Direct || (link.gpu_kernel && wanted == Method::Auto))) {
    return {};
  }

  Options options{.packed = std::ranges::min(kPacked, kPackedAndStaged, {}, cost)};
  // Asked for by name, a span crosses at least the innermost gaps.
  const std::size_t least = std::min<std::size_t>(1, copy.loops.size());
  for (std::size_t depth = least; depth <= copy.loops.size(); ++depth) {
    const Route span{Method::Span, static_cast<std::uint8_t>(depth), true};
    if ((wanted == Method::Span && depth == least) || cost(span) < cost(options.one_sided)) {
      options.one_sided = span;
    }
  }
  if (!link.readable || wanted == Method::Pack) {
    options.saving = kForced;
  } else if (wanted == Method::Auto) {
    options.saving = cost(options.one_sided) - cost(options.packed);
  }
  return options;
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

std::vector<Route> choose_routes(std::span<const RepeatedCopy> copies, const LinkModel& link,
                                 Method wanted, SmallCopies small) {
  std::vector<Options> all;
  all.reserve(copies.size());
  double saving = 0;
  for (const auto& [copy, count] : copies) {
    Options& options = all.emplace_back(count > 0 ? options_for(copy, link, wanted) : Options{});
    const bool is_small_only = copy.loops.empty() || link.owner_gathers;
    if (small == SmallCopies::OneSided && is_small_only && options.saving != kForced) {
      options.saving = 0;
    }
    saving += std::max(options.saving, 0.0) * real(count);
  }
  const bool packs = saving > real(link.round_trip_cost);
  std::vector<Route> routes;
  routes.reserve(all.size());
  for (const Options& options : all) {
    routes.push_back(packs && options.saving > 0 ? options.packed : options.one_sided);
  }
  return routes;
}

Traffic estimate_traffic(std::span<const RepeatedCopy> copies, const LinkModel& link,
                         Method wanted) {
  std::int64_t batch_bytes = 0;
  for (const auto& [copy, count] : copies) {
    batch_bytes = checked_add(batch_bytes, checked_multiply(layout::total_bytes(copy), count));
  }
  PieceCounter unslotted(link, batch_bytes);
  const std::vector<Route> routes = choose_routes(copies, link, wanted);
  // By whether they pass through the owner's slots, and through the reader's.
  std::map<std::pair<bool, bool>, Load> loads;
  Traffic total;
  for (std::size_t i = 0; i < copies.size(); ++i) {
    const auto& [copy, count] = copies[i];
    if (count == 0) continue;
    const Route& route = routes[i];
    Load each = load_of(copy, route, link);
    if (link.operation_cost == 0 && !route.staged) each.operations = 1;
    const std::int64_t bytes = checked_multiply(each.bytes, count);
    Load& load = loads[{route.owner_slot, route.staged}];
    load.bytes += bytes;
    if (route.uses_slot()) {
      load.operations += each.operations * real(count);
    } else {
      for (std::int64_t turn = 0; turn < count; ++turn) {
        load.operations += std::max(each.operations, real(unslotted.cut(each.bytes)));
      }
    }
    accumulate(total,
               {.method = std::string(to_string(route.method)),
                .useful_bytes = static_cast<std::uint64_t>(layout::total_bytes(copy) * count),
                .wire_bytes = static_cast<std::uint64_t>(bytes)});
  }

  std::int64_t slotted_bytes = 0;
  std::int64_t slot_ends = 0;
  for (const auto& [through, load] : loads) {
    const int ends = (through.first ? 1 : 0) + (through.second ? 1 : 0);
    const std::int64_t jobs = divide_up(load.bytes, ends > 0 ? kSlotBytes : link.job_bytes);
    const auto operations = static_cast<std::int64_t>(std::ceil(load.operations));
    total.operations += link.owner_gathers ? jobs : std::max(operations, ends > 0 ? jobs : 0);
    if (ends > 0) slotted_bytes += load.bytes;
    slot_ends = std::max<std::int64_t>(slot_ends, ends);
  }
  total.staging_bytes = std::min(slotted_bytes, link.window * kSlotBytes) * slot_ends;
  if (total.method.empty()) total.method = "none";
  return total;
}

}  // namespace shardwire::datapath
