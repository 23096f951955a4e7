#include "layout/overlap.hpp"

#include <algorithm>
#include <vector>

#include "core/checked.hpp"
#include "core/text.hpp"
#include "layout/bounded_sum.hpp"
#include "layout/copies.hpp"

namespace shardwire::layout {
namespace {

/// The bytes of a view: `bytes.begin` plus any sum of the terms.
struct ByteSet {
  std::size_t index = 0;
  Extent bytes;
  std::vector<Term> terms;  ///< The bytes of an element, then the dims by rising stride.
};

using Group = std::vector<const ByteSet*>;
using IndexPair = std::pair<std::size_t, std::size_t>;

/// None for a view of no bytes.
std::optional<ByteSet> to_byte_set(const Footprint& view, std::size_t index) {
  if (view.strides.size() != view.shape.size()) {
    invalid("the strides {} do not fit the shape {}", format_shape(view.strides),
            format_shape(view.shape));
  }
  StridedCopy walk{.source_offset = view.address, .run_length = view.element_size};
  walk.loops.reserve(view.shape.size());
  for (std::size_t dim = 0; dim < view.shape.size(); ++dim) {
    walk.loops.push_back({view.shape[dim], view.strides[dim], view.strides[dim]});
  }
  walk = simplify(std::move(walk));
  if (walk.run_length == 0) return std::nullopt;

  ByteSet set{index, extent(walk, Side::Source)};
  set.terms.reserve(walk.loops.size() + 1);
  set.terms.push_back({1, walk.run_length - 1});
  for (std::size_t i = walk.loops.size(); i-- > 0;) {
    set.terms.push_back({walk.loops[i].source_stride, walk.loops[i].count - 1});
  }
  return set;
}

/// Counting up from the lowest byte of one and down from the highest of the other, the two meet
/// if their offsets add up to the distance between those bytes. The extents must overlap.
bool share_a_byte(const ByteSet& left, const ByteSet& right) {
  std::vector<Term> terms = left.terms;
  terms.insert(terms.end(), right.terms.begin(), right.terms.end());
  return can_sum_to(std::move(terms), right.bytes.end - 1 - left.bytes.begin);
}

/// A range that contains all of a set's addresses, or all of their remainders modulo a stride.
struct Bound {
  Extent range;
  const ByteSet* set;
};

/// Groups sets whose bounds overlap, directly or through others. Bounds wrap around at `period`.
std::vector<Group> group_by_bound(std::vector<Bound> bounds, std::optional<std::int64_t> period) {
  std::ranges::sort(bounds, {}, [](const Bound& bound) { return bound.range.begin; });
  std::int64_t reach = bounds[0].range.end;
  bool wraps = false;
  for (const Bound& bound : bounds) {
    if (!period || bound.range.end <= *period) continue;
    wraps = true;
    reach = std::max(reach, bound.range.end - *period);
  }
  std::vector<Group> groups(1);
  for (const Bound& bound : bounds) {
    if (bound.range.begin >= reach) groups.emplace_back();
    groups.back().push_back(bound.set);
    reach = std::max(reach, bound.range.end);
  }
  if (wraps && groups.size() > 1) {
    groups[0].insert(groups[0].end(), groups.back().begin(), groups.back().end());
    groups.pop_back();
  }
  return groups;
}

Bound bound_modulo(const ByteSet& set, std::int64_t period) {
  std::int64_t width = 1;
  for (const Term& term : set.terms) width += (term.step % period) * term.most;
  std::int64_t begin = set.bytes.begin % period;
  if (begin < 0) begin += period;
  return {{begin, checked_add(begin, width)}, &set};
}

/// Splits `group` into parts that cannot overlap each other: by address if it can, or else by the
/// remainder modulo a stride, which is what tells column blocks apart.
std::vector<Group> separate(const Group& group) {
  std::vector<Bound> bounds;
  bounds.reserve(group.size());
  for (const ByteSet* set : group) bounds.push_back({set->bytes, set});
  std::vector<Group> parts = group_by_bound(bounds, std::nullopt);

  const ByteSet* widest =
      std::ranges::max(group, {}, [](const ByteSet* set) { return set->bytes.size(); });
  for (const Term& term : widest->terms) {
    if (parts.size() > 1) break;
    if (term.step <= 1) continue;
    for (Bound& bound : bounds) bound = bound_modulo(*bound.set, term.step);
    parts = group_by_bound(bounds, term.step);
  }
  return parts;
}

std::optional<IndexPair> compare_pairs(Group group) {
  std::ranges::sort(group, {}, [](const ByteSet* set) { return set->bytes.begin; });
  for (std::size_t i = 0; i < group.size(); ++i) {
    const ByteSet& lower = *group[i];
    for (const ByteSet* higher : std::span(group).subspan(i + 1)) {
      if (higher->bytes.begin >= lower.bytes.end) break;
      if (share_a_byte(lower, *higher)) return std::minmax(lower.index, higher->index);
    }
  }
  return std::nullopt;
}

}  // namespace

bool overlaps_itself(const Footprint& view) {
  const std::optional<ByteSet> set = to_byte_set(view, 0);
  if (!set) return false;
  // Take the coarsest dim in which two colliding elements differ. The finer dims, with both signs,
  // must then make up for one or more of its steps.
  std::int64_t inner_reach = set->terms[0].most;
  for (std::size_t dim = 1; dim < set->terms.size(); ++dim) {
    const auto [step, most] = set->terms[dim];
    if (step <= inner_reach) {
      std::vector<Term> terms = {{step, most - 1}};
      for (const Term& inner : std::span(set->terms).first(dim)) {
        terms.push_back({inner.step, checked_multiply(inner.most, 2)});
      }
      if (can_sum_to(std::move(terms), inner_reach - step)) return true;
    }
    inner_reach += step * most;
  }
  return false;
}

std::optional<IndexPair> find_overlap(std::span<const Footprint> views) {
  std::vector<ByteSet> sets;
  sets.reserve(views.size());
  for (std::size_t i = 0; i < views.size(); ++i) {
    if (auto set = to_byte_set(views[i], i)) sets.push_back(std::move(*set));
  }
  std::vector<Group> pending(1);
  for (const ByteSet& set : sets) pending[0].push_back(&set);

  while (!pending.empty()) {
    Group group = std::move(pending.back());
    pending.pop_back();
    if (group.size() < 2) continue;
    std::vector<Group> parts = separate(group);
    if (parts.size() > 1) {
      for (Group& part : parts) pending.push_back(std::move(part));
    } else if (const auto pair = compare_pairs(std::move(group))) {
      return pair;
    }
  }
  return std::nullopt;
}

}  // namespace shardwire::layout
