#include "engine/records/manifest.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <tuple>
#include <utility>

#include "core/checked.hpp"
#include "core/tensor/tensor.hpp"
#include "core/text.hpp"
#include "engine/records_generated.h"
#include "layout/copies.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::engine {
namespace {

using flatbuffers::FlatBufferBuilder;

/// Writes each distinct list of numbers once, for all entries to point at.
class EntryWriter {
 public:
  auto operator()(FlatBufferBuilder& builder, const Entry& entry) {
    const Form& form = *entry.form;
    const auto key = builder.CreateString(entry.key);
    const auto shape = once(builder, form.type.shape, shapes_);
    const auto order = once(builder, Bytes(form.dim_order.begin(), form.dim_order.end()), orders_);
    const auto selection = once(builder, flatten(form.shard.selection), shapes_);
    const auto strides = once(builder, form.shard.strides, shapes_);
    return record::CreateEntry(builder, key, static_cast<std::uint8_t>(form.type.kind),
                               static_cast<std::uint8_t>(form.type.dtype), shape,
                               static_cast<std::uint8_t>(form.properties.memory_format),
                               form.properties.requires_grad, form.properties.pinned, order,
                               form.shard.selection.flat.has_value(), selection, entry.place,
                               entry.offset, strides, form.per_rank);
  }

 private:
  template <class Number>
  using List = flatbuffers::Offset<flatbuffers::Vector<Number>>;
  template <class Number>
  using Written = std::map<std::vector<Number>, List<Number>>;

  template <class Number>
  static List<Number> once(FlatBufferBuilder& builder, const std::vector<Number>& numbers,
                           Written<Number>& written) {
    const auto [list, added] = written.try_emplace(numbers);
    if (added) list->second = builder.CreateVector(numbers);
    return list->second;
  }

  Written<std::int64_t> shapes_;
  Written<std::uint8_t> orders_;
};

auto write_buffer(FlatBufferBuilder& builder, const std::vector<Place>& places) {
  std::vector<std::uint64_t> regions;
  Shape offsets;
  for (const Place& place : places) {
    regions.push_back(place.region);
    offsets.push_back(place.offset);
  }
  return record::CreateBufferDirect(builder, &regions, &offsets);
}

std::vector<Place> read_buffer(const record::Buffer& buffer) {
  const auto regions = net::read_numbers(buffer.regions());
  const Shape offsets = net::read_numbers(buffer.offsets());
  if (regions.size() != offsets.size()) invalid("a manifest's buffer is cut short");
  std::vector<Place> places;
  places.reserve(regions.size());
  for (std::size_t i = 0; i < regions.size(); ++i) places.push_back({regions[i], offsets[i]});
  return places;
}

Form read_form(const record::Entry& entry) {
  const Bytes order = net::read_numbers(entry.dim_order());
  return {.type = {static_cast<ValueKind>(entry.kind()), static_cast<DType>(entry.dtype()),
                   net::read_numbers(entry.global_shape())},
          .properties = {static_cast<MemoryFormat>(entry.memory_format()), entry.requires_grad(),
                         entry.pinned()},
          .dim_order = {order.begin(), order.end()},
          .shard = {unflatten(net::read_numbers(entry.selection()), entry.flat()), 0,
                    net::read_numbers(entry.strides())},
          .per_rank = entry.per_rank()};
}

/// Reads and checks each form once, however many entries point at it.
class EntryReader {
 public:
  explicit EntryReader(const std::vector<std::vector<Place>>& buffers) : buffers_(&buffers) {}

  Entry operator()(const record::Entry& stored) {
    Entry entry{net::read_text(stored.key()), nullptr, stored.offset(), stored.place()};
    const Identity identity(
        stored.global_shape(), stored.selection(), stored.strides(), stored.dim_order(),
        {stored.kind(), stored.dtype(), stored.memory_format()},
        {stored.requires_grad(), stored.pinned(), stored.flat(), stored.per_rank()});
    Known& known = known_[identity];
    if (!known.form) known = check(read_form(stored), entry.key);
    entry.form = known.form;

    const auto lacks_place = [&](const auto& places) { return entry.place >= places.size(); };
    const bool empty = known.extent.size() == 0;
    if (buffers_->empty() || (!empty && std::ranges::any_of(*buffers_, lacks_place))) {
      contradicts_itself(entry.key);
    }
    // With its whole extent in range, no offset that the planner derives from it can overflow.
    const StridedCopy extent{.source_offset = checked_add(entry.offset, known.extent.begin),
                             .run_length = known.extent.size()};
    layout::check_bounds(extent, layout::Side::Source, INT64_MAX / 2);
    return entry;
  }

 private:
  using Identity = std::tuple<const void*, const void*, const void*, const void*,
                              std::array<std::uint8_t, 3>, std::array<bool, 4>>;
  struct Known {
    std::shared_ptr<const Form> form;
    layout::Extent extent;
  };

  [[noreturn]] static void contradicts_itself(const std::string& key) {
    invalid("the manifest of '{}' contradicts itself", key);
  }

  static Known check(Form form, const std::string& key) {
    if (form.type.kind > ValueKind::Bytes ||
        form.properties.memory_format > MemoryFormat::Preserve) {
      invalid("the manifest of '{}' has no valid kind or memory format", key);
    }
    count_bytes(form.type.shape, form.type.dtype);
    layout::validate(form.shard.selection, form.type.shape);
    const Shape local = layout::local_shape(form.shard.selection);
    std::vector<std::size_t> dims = form.dim_order;
    std::ranges::sort(dims);
    const bool is_order =
        dims.empty() || (dims.size() == form.type.shape.size() && dims.back() + 1 == dims.size() &&
                         std::ranges::adjacent_find(dims) == dims.end());
    if (!is_order || form.shard.strides.size() != local.size()) contradicts_itself(key);
    StridedCopy view{.run_length = static_cast<std::int64_t>(element_size(form.type.dtype))};
    for (std::size_t dim = 0; dim < local.size(); ++dim) {
      view.loops.push_back({local[dim], form.shard.strides[dim]});
    }
    return {std::make_shared<const Form>(std::move(form)),
            layout::extent(view, layout::Side::Source)};
  }

  const std::vector<std::vector<Place>>* buffers_;
  std::map<Identity, Known> known_;
};

}  // namespace

Shape flatten(const layout::Selection& selection) {
  if (selection.flat) return {selection.flat->start, selection.flat->stop};
  Shape numbers;
  for (const auto& runs : selection.intervals) {
    numbers.push_back(std::ssize(runs));
    for (const layout::Interval& run : runs) numbers.insert(numbers.end(), {run.start, run.stop});
  }
  return numbers;
}

layout::Selection unflatten(const Shape& numbers, bool flat) {
  std::size_t position = 0;
  const auto next = [&] {
    if (position == numbers.size()) invalid("a manifest's slice is cut short");
    return numbers[position++];
  };
  if (flat) return {.flat = layout::Interval{next(), next()}};
  layout::Selection selection;
  while (position < numbers.size()) {
    auto& runs = selection.intervals.emplace_back();
    for (std::int64_t count = next(); count > 0; --count) runs.push_back({next(), next()});
  }
  return selection;
}

std::string to_string(const TensorType& type) {
  if (type.kind == ValueKind::Bytes) return fmt::format("{} bytes", count_elements(type.shape));
  return fmt::format("{} {}", to_string(type.dtype), format_shape(type.shape));
}

std::span<const Entry> Manifest::find(std::string_view key, std::size_t guess) const {
  const bool guessed = guess < entries.size() && entries[guess].key == key &&
                       (guess == 0 || entries[guess - 1].key != key);
  const auto first = guessed ? entries.begin() + static_cast<std::ptrdiff_t>(guess)
                             : std::ranges::lower_bound(entries, key, std::less{}, &Entry::key);
  return {first,
          std::find_if(first, entries.end(), [&](const Entry& entry) { return entry.key != key; })};
}

Bytes encode(const Manifest& manifest) {
  FlatBufferBuilder builder;
  const auto address = builder.CreateString(manifest.owner.address);
  const auto entries = net::write_tables(builder, manifest.entries, EntryWriter());
  const auto buffers = net::write_tables(builder, manifest.buffers, write_buffer);
  const auto unmatched = manifest.unmatched_overrides.empty()
                             ? 0
                             : builder.CreateVectorOfStrings(manifest.unmatched_overrides);
  builder.Finish(record::CreateManifest(builder, manifest.id, manifest.owner.id, address,
                                        manifest.owner.host, entries, buffers,
                                        manifest.version.number, manifest.version.serial,
                                        manifest.in_place, manifest.put_at, unmatched));
  return net::finished_bytes(builder);
}

Manifest decode_manifest(ByteSpan bytes) {
  const auto& message = net::verified<record::Manifest>(bytes);
  Manifest manifest{
      .id = message.id(),
      .owner = {message.owner_id(), net::read_text(message.owner_address()), message.owner_host()},
      .buffers = net::read_tables(message.buffers(), read_buffer),
      .version = {message.version(), message.serial(),
                  message.serial() != 0 ? static_cast<std::uint64_t>(message.id()) : 0},
      .in_place = message.in_place(),
      .put_at = message.put_at()};
  manifest.unmatched_overrides = net::read_tables(
      message.unmatched_overrides(), [](const flatbuffers::String& text) { return text.str(); });
  manifest.entries = net::read_tables(message.entries(), EntryReader(manifest.buffers));
  if (!std::ranges::is_sorted(manifest.entries, {}, &Entry::key)) {
    invalid("a manifest's keys are out of order");
  }

  return manifest;
}

}  // namespace shardwire::engine
