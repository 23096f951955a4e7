#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/bytes.hpp"
#include "datapath/peer_address.hpp"
#include "engine/records/entry_lists.hpp"
#include "layout/planning/planner.hpp"
#include "shardwire/tensor.hpp"
#include "transport/place.hpp"

namespace shardwire::engine {

/// What all shards of a key have in common.
struct TensorType {
  ValueKind kind = ValueKind::Tensor;
  DType dtype = DType::UInt8;
  Shape shape;

  bool operator==(const TensorType&) const = default;
};

/// "bfloat16 [4, 8]".
std::string to_string(const TensorType& type);

/// All about a shard but its key and where it lies. Most tensors of a model have one of a few.
struct Form {
  TensorType type;
  TensorProperties properties;
  std::vector<std::size_t> dim_order;  ///< For a reader's new tensor. Empty for row-major.
  layout::Shard shard;                 ///< At offset 0.
  bool per_rank = false;               ///< Replicas may differ, and the lowest rank's is read.
  bool outlasts_retract = false;       ///< A copy, in a share that serves other entries in place.

  [[nodiscard]] bool is_empty() const { return layout::count_selected(shard.selection) == 0; }
  [[nodiscard]] std::int64_t bytes() const;
  bool operator==(const Form&) const = default;
};

using transport::Place;

/// Orders the puts of one key. A whole tensor put without a version keeps the newest number, and
/// gets a serial that is above all before it and its own.
struct PutVersion {
  std::uint64_t number = 0;
  std::uint64_t serial = 0;
  std::uint64_t tie_break = 0;

  auto operator<=>(const PutVersion&) const = default;
};

/// Which shards a publication holds. Each is an entry, and they are in order of their keys.
struct Manifest {
  ManifestId id{};
  datapath::PeerAddress owner;
  std::shared_ptr<const KeyList> keys;
  std::shared_ptr<const FormList> form_list;
  std::vector<Form> forms;
  std::size_t buffers = 1;  ///< A version lies in one of these; a lease says which.
  /// Of each entry's first element, in each buffer in turn. The reader of a share has none here,
  /// and asks the owner.
  std::vector<Place> places;
  // For a put:
  PutVersion version;
  bool in_place = false;
  std::uint64_t put_at = 0;  ///< The directory's revision when it began.
  // For a share:
  std::vector<std::string> unmatched_overrides;
  std::vector<std::string> unmatched_quantized;

  /// A put is offered once, under its manifest's number.
  [[nodiscard]] PublicationId publication() const { return PublicationId(id); }
  [[nodiscard]] std::size_t size() const { return keys->keys.size(); }
  [[nodiscard]] const std::string& key(std::size_t entry) const { return keys->keys[entry]; }
  [[nodiscard]] const Form& form(std::size_t entry) const { return forms[form_list->forms[entry]]; }
  [[nodiscard]] const Place& place(std::size_t buffer, std::size_t entry) const {
    return places[(buffer * size()) + entry];
  }

  struct Shard {
    std::string_view key;
    const Form* form;
  };
  /// Sets the entries, which are in order, and their places. Those of an empty one mean nothing.
  void fill(std::span<const Shard> shards, std::vector<Place> all_places);
};
using ManifestPtr = std::shared_ptr<const Manifest>;

/// One shard of one key.
struct Entry {
  const Manifest* manifest = nullptr;
  std::uint32_t number = 0;

  [[nodiscard]] const std::string& key() const { return manifest->key(number); }
  [[nodiscard]] const Form& form() const { return manifest->form(number); }
  /// Whether the two are the same memory.
  [[nodiscard]] bool is_tied_to(const Entry& other) const;
  bool operator==(const Entry&) const = default;
};

/// A selection as the numbers that messages hold, and back. The result is yet to be validated.
Shape flatten(const layout::Selection& selection);
layout::Selection unflatten(const Shape& numbers, bool flat);

Bytes encode_places(std::span<const Place> places);
/// Refuses other than one for each entry and buffer.
std::vector<Place> decode_places(ByteSpan bytes, const Manifest& manifest);

/// With all its lists and places.
Bytes encode(const Manifest& manifest);
/// Refuses a manifest that is not consistent in itself.
Manifest decode_manifest(ByteSpan bytes);

// The same for a manifest whose lists may lie elsewhere (manifest_store.hpp).
struct EncodedList {
  Bytes bytes;
  std::string digest;
};
struct EncodedLists {
  EncodedList keys;
  EncodedList forms;
};
enum class WithPlaces : std::uint8_t { No, Yes };
Bytes encode(const Manifest& manifest, const EncodedLists& lists, WithPlaces with_places);
EncodedLists lists_in(ByteSpan bytes);
Manifest decode_manifest(ByteSpan bytes, std::shared_ptr<const KeyList> keys,
                         std::shared_ptr<const FormList> form_list);

}  // namespace shardwire::engine
