#include "engine/records/manifest.hpp"

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "core/tensor/tensor.hpp"
#include "core/text.hpp"
#include "engine/records_generated.h"
#include "layout/copies.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::engine {
namespace {

using flatbuffers::FlatBufferBuilder;

auto write_form(FlatBufferBuilder& builder, const Form& form) {
  const Bytes order(form.dim_order.begin(), form.dim_order.end());
  const Shape selection = flatten(form.shard.selection);
  return record::CreateFormDirect(builder, static_cast<std::uint8_t>(form.type.kind),
                                  static_cast<std::uint8_t>(form.type.dtype), &form.type.shape,
                                  static_cast<std::uint8_t>(form.properties.memory_format),
                                  form.properties.requires_grad, form.properties.pinned, &order,
                                  form.shard.selection.flat.has_value(), &selection,
                                  &form.shard.strides, form.per_rank, form.outlasts_retract);
}

void check(const Form& form) {
  if (form.type.kind > ValueKind::Bytes || form.properties.memory_format > MemoryFormat::Preserve) {
    invalid("a manifest has no valid kind or memory format");
  }
  count_bytes(form.type.shape, form.type.dtype);
  layout::validate(form.shard.selection, form.type.shape);
  const Shape local = layout::local_shape(form.shard.selection);
  std::vector<std::size_t> dims = form.dim_order;
  std::ranges::sort(dims);
  const bool is_order =
      dims.empty() || (dims.size() == form.type.shape.size() && dims.back() + 1 == dims.size() &&
                       std::ranges::adjacent_find(dims) == dims.end());
  if (!is_order || form.shard.strides.size() != local.size()) {
    invalid("a manifest contradicts itself");
  }
  // With its whole extent in range, no offset that the planner derives from it can overflow.
  StridedCopy view{.source_offset = INT64_MAX / 4,
                   .run_length = static_cast<std::int64_t>(element_size(form.type.dtype))};
  for (std::size_t dim = 0; dim < local.size(); ++dim) {
    view.loops.push_back({local[dim], form.shard.strides[dim]});
  }
  layout::check_bounds(view, layout::Side::Source, INT64_MAX / 2);
}

Form read_form(const record::Form& stored) {
  const Bytes order = net::read_numbers(stored.dim_order());
  Form form{.type = {static_cast<ValueKind>(stored.kind()), static_cast<DType>(stored.dtype()),
                     net::read_numbers(stored.global_shape())},
            .properties = {static_cast<MemoryFormat>(stored.memory_format()),
                           stored.requires_grad(), stored.pinned()},
            .dim_order = {order.begin(), order.end()},
            .shard = {unflatten(net::read_numbers(stored.selection()), stored.flat()), 0,
                      net::read_numbers(stored.strides())},
            .per_rank = stored.per_rank(),
            .outlasts_retract = stored.outlasts_retract()};
  check(form);
  return form;
}

auto write_list(FlatBufferBuilder& builder, const EncodedList& list) {
  return list.digest.empty() ? record::CreateListDirect(builder, &list.bytes)
                             : record::CreateListDirect(builder, nullptr, list.digest.c_str());
}

EncodedList read_list(const record::List* list) {
  if (list == nullptr) return {};
  return {net::read_numbers(list->bytes()), net::read_text(list->digest())};
}

bool comes_before(const Form* left, const Form* right) {
  const auto fields = [](const Form& form) {
    return std::tie(form.type.shape, form.shard.selection, form.shard.strides, form.type.kind,
                    form.type.dtype, form.properties.memory_format, form.properties.requires_grad,
                    form.properties.pinned, form.dim_order, form.per_rank, form.outlasts_retract);
  };
  return fields(*left) < fields(*right);
}

/// Needs the forms of `list`, and the first buffer's places.
void find_ties(const Manifest& manifest, FormList& list) {
  std::vector<std::tuple<Place, std::uint32_t, std::uint32_t>> by_place;
  for (std::uint32_t entry = 0; entry < list.forms.size(); ++entry) {
    if (manifest.forms[list.forms[entry]].is_empty()) continue;
    by_place.emplace_back(manifest.places[entry], list.forms[entry], entry);
  }
  std::ranges::sort(by_place);
  for (std::size_t first = 0, i = 1; i < by_place.size(); ++i) {
    const auto& [place, form, entry] = by_place[i];
    const auto& [first_place, first_form, first_entry] = by_place[first];
    if (place == first_place && form == first_form) {
      list.ties.emplace_back(entry, first_entry);
    } else {
      first = i;
    }
  }
  std::ranges::sort(list.ties);
}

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

std::int64_t Form::bytes() const {
  return layout::count_selected(shard.selection) *
         static_cast<std::int64_t>(element_size(type.dtype));
}

void Manifest::fill(std::span<const Shard> shards, std::vector<Place> all_places) {
  KeyList key_list;
  FormList numbers;
  std::map<const Form*, std::uint32_t, decltype(&comes_before)> known(comes_before);
  forms.clear();
  places = std::move(all_places);
  for (const auto& [key, form] : shards) {
    const auto [number, added] = known.try_emplace(form, known.size());
    if (added) forms.push_back(*form);
    // The same as the one before is the shortest to send.
    for (std::size_t at = key_list.keys.size(); form->is_empty() && at < places.size();
         at += shards.size()) {
      places[at] = at > 0 ? places[at - 1] : Place{};
    }
    key_list.keys.emplace_back(key);
    numbers.forms.push_back(number->second);
  }
  numbers.form_count = forms.size();
  find_ties(*this, numbers);
  keys = std::make_shared<const KeyList>(std::move(key_list));
  form_list = std::make_shared<const FormList>(std::move(numbers));
}

bool Entry::is_tied_to(const Entry& other) const {
  if (manifest == other.manifest) {
    return manifest->form_list->alias_of(number) == manifest->form_list->alias_of(other.number);
  }
  return !manifest->places.empty() && !other.manifest->places.empty() &&
         manifest->owner.id == other.manifest->owner.id && form().type == other.form().type &&
         form().shard == other.form().shard &&
         manifest->place(0, number) == other.manifest->place(0, other.number);
}

Bytes encode_places(std::span<const Place> places) {
  Bytes bytes;
  transport::PlaceCoder coder;
  for (const Place& place : places) coder.append(bytes, place);
  return bytes;
}

std::vector<Place> decode_places(ByteSpan bytes, const Manifest& manifest) {
  std::vector<Place> places(manifest.size() * manifest.buffers);
  transport::PlaceCoder coder;
  for (Place& place : places) place = coder.take(bytes);
  if (!bytes.empty()) invalid("a manifest has more places than entries");
  return places;
}

Bytes encode(const Manifest& manifest, const EncodedLists& lists, WithPlaces with_places) {
  FlatBufferBuilder builder;
  const auto address = builder.CreateString(manifest.owner.address);
  const auto keys = write_list(builder, lists.keys);
  const auto form_list = write_list(builder, lists.forms);
  const auto forms = net::write_tables(builder, manifest.forms, write_form);
  const auto places = with_places == WithPlaces::No || manifest.places.empty()
                          ? 0
                          : builder.CreateVector(encode_places(manifest.places));
  const auto patterns = [&](const std::vector<std::string>& list) {
    return list.empty() ? 0 : builder.CreateVectorOfStrings(list);
  };
  const auto overrides = patterns(manifest.unmatched_overrides);
  const auto quantized = patterns(manifest.unmatched_quantized);
  builder.Finish(record::CreateManifest(
      builder, manifest.id, manifest.owner.id, address, manifest.owner.host, keys, form_list, forms,
      manifest.buffers, places, manifest.version.number, manifest.version.serial, manifest.in_place,
      manifest.put_at, overrides, quantized));
  return net::finished_bytes(builder);
}

Bytes encode(const Manifest& manifest) {
  return encode(manifest, {{manifest.keys->encode()}, {manifest.form_list->encode()}},
                WithPlaces::Yes);
}

EncodedLists lists_in(ByteSpan bytes) {
  const auto& message = net::verified<record::Manifest>(bytes);
  return {read_list(message.keys()), read_list(message.form_list())};
}

Manifest decode_manifest(ByteSpan bytes, std::shared_ptr<const KeyList> keys,
                         std::shared_ptr<const FormList> form_list) {
  const auto& message = net::verified<record::Manifest>(bytes);
  Manifest manifest{
      .id = message.id(),
      .owner = {message.owner_id(), net::read_text(message.owner_address()), message.owner_host()},
      .keys = std::move(keys),
      .form_list = std::move(form_list),
      .forms = net::read_tables(message.forms(), read_form),
      .buffers = message.buffers(),
      .version = {message.version(), message.serial(),
                  message.serial() != 0 ? static_cast<std::uint64_t>(message.id()) : 0},
      .in_place = message.in_place(),
      .put_at = message.put_at()};
  const auto as_string = [](const flatbuffers::String& text) { return text.str(); };
  manifest.unmatched_overrides = net::read_tables(message.unmatched_overrides(), as_string);
  manifest.unmatched_quantized = net::read_tables(message.unmatched_quantized(), as_string);
  if (manifest.form_list->forms.size() != manifest.size() ||
      manifest.form_list->form_count != manifest.forms.size() || manifest.buffers < 1 ||
      manifest.buffers > kMaxSnapshots) {
    invalid("a manifest contradicts itself");
  }
  const Bytes places = net::read_numbers(message.places());
  if (!places.empty()) manifest.places = decode_places(places, manifest);
  return manifest;
}

Manifest decode_manifest(ByteSpan bytes) {
  const EncodedLists lists = lists_in(bytes);
  return decode_manifest(bytes, std::make_shared<const KeyList>(KeyList::decode(lists.keys.bytes)),
                         std::make_shared<const FormList>(FormList::decode(lists.forms.bytes)));
}

}  // namespace shardwire::engine
