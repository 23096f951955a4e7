#include "engine/manifest.hpp"

#include <algorithm>

#include "core/tensor.hpp"
#include "core/text.hpp"
#include "engine/records_generated.h"
#include "layout/copies.hpp"
#include "net/message.hpp"

namespace shardwire::engine {
namespace {

using flatbuffers::FlatBufferBuilder;

auto write_entry(FlatBufferBuilder& builder, const Entry& entry) {
  const auto key = builder.CreateString(entry.key);
  const auto shape = builder.CreateVector(entry.type.shape);
  const auto order = builder.CreateVector(Bytes(entry.dim_order.begin(), entry.dim_order.end()));
  const auto selection = builder.CreateVector(flatten(entry.shard.selection));
  const auto strides = builder.CreateVector(entry.shard.strides);
  return record::CreateEntry(builder, key, static_cast<std::uint8_t>(entry.type.kind),
                             static_cast<std::uint8_t>(entry.type.dtype), shape,
                             static_cast<std::uint8_t>(entry.properties.memory_format),
                             entry.properties.requires_grad, entry.properties.pinned, order,
                             entry.shard.selection.flat.has_value(), selection, entry.place,
                             entry.shard.offset, strides);
}

Entry read_entry(const record::Entry& entry) {
  const Bytes order = net::read_numbers(entry.dim_order());
  return {.key = net::read_text(entry.key()),
          .type = {static_cast<ValueKind>(entry.kind()), static_cast<DType>(entry.dtype()),
                   net::read_numbers(entry.global_shape())},
          .properties = {static_cast<MemoryFormat>(entry.memory_format()), entry.requires_grad(),
                         entry.pinned()},
          .dim_order = {order.begin(), order.end()},
          .shard = {unflatten(net::read_numbers(entry.selection()), entry.flat()), entry.offset(),
                    net::read_numbers(entry.strides())},
          .place = entry.place()};
}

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

void check_entry(const Entry& entry, const Manifest& manifest) {
  count_bytes(entry.type.shape, entry.type.dtype);
  layout::validate(entry.shard.selection, entry.type.shape);
  const Shape local = layout::local_shape(entry.shard.selection);
  std::vector<std::size_t> dims = entry.dim_order;
  std::ranges::sort(dims);
  const bool is_order =
      dims.empty() || (dims.size() == entry.type.shape.size() && dims.back() + 1 == dims.size() &&
                       std::ranges::adjacent_find(dims) == dims.end());
  const auto lacks_place = [&](const auto& places) { return entry.place >= places.size(); };
  if (!is_order || entry.shard.strides.size() != local.size() || manifest.buffers.empty() ||
      (count_elements(local) > 0 && std::ranges::any_of(manifest.buffers, lacks_place))) {
    invalid("the manifest of '{}' contradicts itself", entry.key);
  }
  // With its whole extent in range, no offset that the planner derives from it can overflow.
  StridedCopy view{.source_offset = entry.shard.offset,
                   .run_length = static_cast<std::int64_t>(element_size(entry.type.dtype))};
  for (std::size_t dim = 0; dim < local.size(); ++dim) {
    view.loops.push_back({local[dim], entry.shard.strides[dim]});
  }
  layout::check_bounds(view, layout::Side::Source, INT64_MAX / 2);
}

}  // namespace

Shape flatten(const layout::Selection& selection) {
  if (selection.flat) return {selection.flat->start, selection.flat->stop};
  Shape numbers;
  for (const auto& runs : selection.runs) {
    numbers.push_back(std::ssize(runs));
    for (const layout::Run& run : runs) numbers.insert(numbers.end(), {run.start, run.stop});
  }
  return numbers;
}

layout::Selection unflatten(const Shape& numbers, bool flat) {
  std::size_t position = 0;
  const auto next = [&] {
    if (position == numbers.size()) invalid("a manifest's slice is cut short");
    return numbers[position++];
  };
  if (flat) return {.flat = layout::Run{next(), next()}};
  layout::Selection selection;
  while (position < numbers.size()) {
    auto& runs = selection.runs.emplace_back();
    for (std::int64_t count = next(); count > 0; --count) runs.push_back({next(), next()});
  }
  return selection;
}

std::string to_string(const TensorType& type) {
  if (type.kind == ValueKind::Bytes) return fmt::format("{} bytes", count_elements(type.shape));
  return fmt::format("{} {}", to_string(type.dtype), format_shape(type.shape));
}

std::span<const Entry> Manifest::find(std::string_view key) const {
  const auto first =
      std::ranges::partition_point(entries, [&](const Entry& entry) { return entry.key < key; });
  return {first,
          std::find_if(first, entries.end(), [&](const Entry& entry) { return entry.key != key; })};
}

Bytes encode(const Manifest& manifest) {
  FlatBufferBuilder builder;
  const auto address = builder.CreateString(manifest.owner.address);
  const auto entries = net::write_tables(builder, manifest.entries, write_entry);
  const auto buffers = net::write_tables(builder, manifest.buffers, write_buffer);
  builder.Finish(record::CreateManifest(
      builder, manifest.id, manifest.owner.id, address, manifest.owner.host, entries, buffers,
      manifest.version.number, manifest.version.serial, manifest.in_place));
  return net::finished_bytes(builder);
}

Manifest decode_manifest(ByteSpan bytes) {
  const auto& message = net::verified<record::Manifest>(bytes);
  Manifest manifest{
      .id = message.id(),
      .owner = {message.owner_id(), net::read_text(message.owner_address()), message.owner_host()},
      .entries = net::read_tables(message.entries(), read_entry),
      .buffers = net::read_tables(message.buffers(), read_buffer),
      .version = {message.version(), message.serial(), message.serial() != 0 ? message.id() : 0},
      .in_place = message.in_place()};
  if (!std::ranges::is_sorted(manifest.entries, {}, &Entry::key)) {
    invalid("a manifest's keys are out of order");
  }
  for (const Entry& entry : manifest.entries) check_entry(entry, manifest);
  return manifest;
}

}  // namespace shardwire::engine
