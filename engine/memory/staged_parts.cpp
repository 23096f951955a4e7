#include "engine/memory/staged_parts.hpp"

#include <algorithm>
#include <utility>

#include "core/checked.hpp"
#include "core/limits.hpp"
#include "core/mapping.hpp"
#include "core/tensor/dtype.hpp"
#include "core/tensor/tensor.hpp"
#include "engine/memory/split_view.hpp"
#include "engine/memory/view_copies.hpp"
#include "engine/memory/views.hpp"

namespace shardwire::engine {
namespace {

/// A split view is read in place as several views, unless those would be both many and small.
constexpr std::int64_t kFewViews = 16;
constexpr std::int64_t kLargeViewBytes = 16 * kKiB;

std::int64_t room_for(const Part& part) {
  return round_up(part.tensor.num_bytes(), kCacheLineBytes);
}

bool has_other_shape(const Part& part) {
  const auto* box = std::get_if<Slice>(&part.slice);
  return box != nullptr && box->shape != part.tensor.shape;
}

std::optional<Slice> box_of(const layout::Selection& selection) {
  if (selection.flat) return {};
  Slice box;
  for (const auto& intervals : selection.intervals) {
    if (intervals.size() != 1) return {};
    box.offsets.push_back(intervals.front().start);
    box.shape.push_back(intervals.front().stop - intervals.front().start);
  }
  return box;
}

Part with_view(Part part, const Slice& box, const TensorView& view) {
  part.slice = box;
  part.tensor = view;
  return part;
}

/// `part` as the buffer will hold it. It is still its destination that may move, or be written.
Part in_buffer(Part part, const Shape& shape, DType dtype) {
  part.tensor = {.dtype = dtype,
                 .shape = shape,
                 .strides = dense_strides(shape),
                 .tracking = part.tensor.tracking};
  return part;
}

}  // namespace

bool StagedParts::is_needed(std::span<const Part> given, const Rules& rules) {
  return rules.cast || rules.whole_copy || std::ranges::any_of(given, [](const Part& part) {
           return part.staged || has_other_shape(part);
         });
}

StagedParts::StagedParts(std::span<const Part> given, Types types, const Rules& rules)
    : types_(std::move(types)), load_bytes_(rules.bytes) {
  std::vector<layout::Footprint> views(given.size(), no_view());
  for (std::size_t i = 0; i < given.size(); ++i) {
    if (types_[i] && !given[i].staged) views[i] = footprint_of(given[i].tensor);
  }
  const std::vector<std::size_t> aliases = find_aliases(views);
  for (std::size_t i = 0; i < given.size(); ++i) {
    try {
      aliases[i] == i ? add_pieces(i, given[i], rules) : add_alias(i, aliases[i], given, rules);
    } catch (const Error& error) {
      throw in_context(fmt::format("cannot read '{}'", given[i].key), error);
    }
  }
  place(rules);
}

void StagedParts::add(std::size_t origin, Part part, std::optional<Placed> placed) {
  if (placed) placed_[parts_.size()] = *std::move(placed);
  aliases_.push_back(parts_.size());
  origins_.push_back(origin);
  parts_.push_back(std::move(part));
}

/// A part that does not fit its source is left as it is, for `Destinations` to refuse.
void StagedParts::add_pieces(std::size_t origin, const Part& part, const Rules& rules) {
  if (!add_rewritten(origin, part, rules)) add(origin, part);
}

bool StagedParts::add_rewritten(std::size_t origin, const Part& part, const Rules& rules) {
  const std::optional<TensorType>& type = types_[origin];
  if (!type) return false;
  const layout::Selection selection = layout::select(part.slice, type->shape);
  const Shape shape = layout::local_shape(selection);
  if (part.staged) {
    add(origin, in_buffer(part, shape, type->dtype), Placed{});
    return true;
  }

  const TensorView& tensor = part.tensor;
  const bool casts = tensor.dtype != type->dtype;
  if (casts && !(rules.cast && is_floating(tensor.dtype) && is_floating(type->dtype))) {
    return false;
  }
  if (casts && (element_size(tensor.dtype) == 1 || element_size(type->dtype) == 1)) {
    invalid("the source is {} and the destination {}, and a cast knows nothing of FP8's scales",
            to_string(type->dtype), to_string(tensor.dtype));
  }
  if (tensor.shape == shape ? !casts && !rules.whole_copy : !has_other_shape(part)) return false;

  const Device device = device_of(footprint_of(tensor));
  const std::optional<Slice> box = box_of(selection);
  const std::optional<SplitView> split = box ? SplitView::of(*box, tensor) : std::nullopt;
  if (!split && tensor.shape != shape) return false;
  if (rules.whole_copy) {
    // It does not depend on where the destination lies by the time of the commit.
    Part copy = in_buffer(part, shape, type->dtype);
    copy.tensor.tracking = {};
    if (rules.whole_copy == StageMemory::Pinned && device.is_gpu()) pins_for_ = device;
    add(origin, copy, Placed{rules.whole_copy == StageMemory::Device ? device : Device{}});
    return true;
  }
  if (!split) {
    add(origin, in_buffer(part, shape, type->dtype), Placed{device, tensor});
    return true;
  }
  const std::int64_t views = split->count_unsplit();
  if (!casts && (views <= kFewViews || tensor.num_bytes() / views >= kLargeViewBytes)) {
    for (const SplitView& each : split->unsplit()) {
      add(origin, with_view(part, each.box(), each.view()));
    }
    return true;
  }
  const std::int64_t half = rules.bytes / 2 / kCacheLineBytes * kCacheLineBytes;
  for (const SplitView& each :
       split->cut(half / static_cast<std::int64_t>(element_size(type->dtype)))) {
    const Part piece = with_view(part, each.box(), each.view());
    add(origin, in_buffer(piece, each.box().shape, type->dtype), Placed{device, each.view()});
  }
  return true;
}

void StagedParts::add_alias(std::size_t origin, std::size_t of, std::span<const Part> given,
                            const Rules& rules) {
  const auto [first, last] = std::ranges::equal_range(origins_, of);
  const auto start = static_cast<std::size_t>(first - origins_.begin());
  const auto count = static_cast<std::size_t>(last - first);
  const std::size_t own = parts_.size();
  add_pieces(origin, given[origin], rules);
  bool alike = parts_.size() - own == count;
  for (std::size_t i = 0; alike && i < count; ++i) {
    const TensorView& mine = parts_[own + i].tensor;
    const TensorView& theirs = parts_[start + i].tensor;
    alike = mine.dtype == theirs.dtype && mine.shape == theirs.shape && mine.data == theirs.data;
    aliases_[own + i] = start + i;
    placed_.erase(own + i);
  }
  if (!alike) invalid("it has one destination with '{}', but another type", given[of].key);
}

std::int64_t StagedParts::group_limit(const Rules& rules) const {
  std::int64_t total = 0;
  const Part* largest = nullptr;
  for (const auto& [part, placed] : placed_) {
    total = checked_add(total, room_for(parts_[part]));
    if (largest == nullptr || room_for(parts_[part]) > room_for(*largest)) largest = &parts_[part];
  }
  const std::int64_t at_once = copies_for_load_ ? 2 * total : total;
  if (at_once <= rules.bytes || rules.whole_copy) return total;
  const std::int64_t needed = std::min(at_once, 2 * room_for(*largest));
  if (needed > rules.bytes && !rules.may_grow) {
    fail(ErrorCode::LimitExceeded,
         "'{}' cannot be staged in pieces, so staging_bytes must be {} or more, not {}",
         largest->key, needed, rules.bytes);
  }
  return needed == at_once ? total : std::max(needed, rules.bytes) / 2;
}

void StagedParts::place(const Rules& rules) {
  // A whole copy must outlast `load` too, for a commit that is repeated and for the next delta.
  copies_for_load_ =
      (rules.is_served || rules.whole_copy) && std::ranges::any_of(parts_, &Part::staged);
  const std::int64_t limit = group_limit(rules);
  std::map<Device, std::int64_t> halves;
  std::map<Device, std::int64_t> used;
  std::int64_t in_group = 0;
  for (auto& [part, placed] : placed_) {
    const std::int64_t room = room_for(parts_[part]);
    if (in_group + room > limit) {
      ends_.push_back(part);
      used.clear();
      in_group = 0;
    }
    in_group += room;
    placed.offset = std::exchange(used[placed.device], used[placed.device] + room);
    halves[placed.device] = std::max(halves[placed.device], used[placed.device]);
    staged_bytes_ += parts_[part].tensor.num_bytes();
  }
  ends_.push_back(parts_.size());

  for (const auto& [device, half] : halves)
    allocate(device, ends_.size() > 1 ? 2 * half : half, rules);
  for (std::size_t part = 0; part < parts_.size(); ++part) {
    const auto placed = placed_.find(aliases_[part]);
    if (placed == placed_.end()) continue;
    const auto group = std::ranges::upper_bound(ends_, placed->first) - ends_.begin();
    const TensorView& buffer = buffers_.at(placed->second.device);
    const std::int64_t offset = (group % 2 * halves[placed->second.device]) + placed->second.offset;
    parts_[part].tensor.data = static_cast<std::byte*>(buffer.data) + offset;
    parts_[part].tensor.owner = buffer.owner;
  }
}

void StagedParts::allocate(Device device, std::int64_t size, const Rules& rules) {
  if (rules.whole_copy && !device.is_gpu()) check_free_memory(size, "the staged copy");
  const bool pins = pins_for_ && !device.is_gpu();
  // Only from 1 MiB on does it get pages of its own.
  const std::int64_t room = pins ? round_up(size + 1, kMiB) : size;
  const TensorView& buffer = buffers_[device] = allocate_tensor({room}, DType::UInt8, device);
  if (pins) pinned_.emplace(*pins_for_, static_cast<std::byte*>(buffer.data), room);
}

bool StagedParts::lasts(std::size_t part) const {
  return ends_.size() == 1 || !placed_.contains(aliases_[part]);
}

bool StagedParts::is_mostly_buffered() const {
  std::int64_t bytes = 0;
  for (const Part& part : parts_) bytes += part.tensor.num_bytes();
  return staged_bytes_ > bytes / 2;
}

std::int64_t StagedParts::buffer_bytes() const {
  std::int64_t bytes = 0;
  for (const auto& [device, buffer] : buffers_) bytes += buffer.num_bytes();
  return bytes;
}

Part StagedParts::for_load(std::size_t part) const {
  Part given = parts_[part];
  if (!copies_for_load_ || !lasts(part)) return given;
  const TensorView copy = allocate_tensor(given.tensor.shape, given.tensor.dtype);
  std::copy_n(static_cast<const std::byte*>(given.tensor.data), given.tensor.num_bytes(),
              static_cast<std::byte*>(copy.data));
  given.tensor.data = copy.data;
  given.tensor.owner = copy.owner;
  return given;
}

void StagedParts::unload(std::size_t group, net::Reactor& reactor, const StagedLoader& load) const {
  ViewCopies copies;
  std::vector<Part> loaded;
  const auto last = placed_.lower_bound(ends_[group]);
  for (auto at = placed_.lower_bound(group > 0 ? ends_[group - 1] : 0); at != last; ++at) {
    const Part& part = parts_[at->first];
    const std::optional<TensorView>& destination = at->second.destination;
    if (!destination) {
      loaded.push_back(for_load(at->first));
      continue;
    }
    if (destination->tracking.has_moved()) {
      invalid("the destination of '{}' was freed or moved during the read", part.key);
    }
    copies.add({part.tensor.data, part.tensor.dtype, destination->shape}, *destination, part.key);
  }
  copies.run(reactor);
  if (!loaded.empty()) load(loaded);
}

void StagedParts::load_all(const StagedLoader& load) const {
  std::vector<Part> group;
  std::int64_t bytes = 0;
  for (const auto& [part, placed] : placed_) {
    if (!parts_[part].staged) continue;
    if (!group.empty() && bytes + room_for(parts_[part]) > load_bytes_) {
      load(std::exchange(group, {}));
      bytes = 0;
    }
    bytes += room_for(parts_[part]);
    group.push_back(for_load(part));
  }
  if (!group.empty()) load(group);
}

const std::byte* StagedParts::pinned_on(Device device, const void* data) const {
  if (!pinned_) return nullptr;
  const auto* start = static_cast<const std::byte*>(buffers_.at(Device{}).data);
  return pinned_->on(device) + (static_cast<const std::byte*>(data) - start);
}

}  // namespace shardwire::engine
