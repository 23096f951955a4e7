#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/bytes.hpp"
#include "datapath/peer_address.hpp"
#include "layout/planning/planner.hpp"
#include "shardwire/tensor.hpp"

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

  bool operator==(const Form&) const = default;
};

/// One shard of one key.
struct Entry {
  std::string key;
  std::shared_ptr<const Form> form;
  std::int64_t offset = 0;  ///< Of its first element, from the place.
  std::uint32_t place = 0;  ///< An index into a buffer. Unused for an empty shard.

  [[nodiscard]] const TensorType& type() const { return form->type; }
  [[nodiscard]] const layout::Selection& selection() const { return form->shard.selection; }
};

struct Place {
  std::uint64_t region = 0;
  std::int64_t offset = 0;

  bool operator==(const Place&) const = default;
};

/// Orders the puts of one key. A whole tensor put without a version keeps the newest number, and
/// gets a serial that is above all before it and its own.
struct PutVersion {
  std::uint64_t number = 0;
  std::uint64_t serial = 0;
  std::uint64_t tie_break = 0;

  auto operator<=>(const PutVersion&) const = default;
};

/// Which shards a publication holds, and where.
struct Manifest {
  ManifestId id{};
  datapath::PeerAddress owner;
  std::vector<Entry> entries;  ///< Sorted by key.
  /// A version lies in one of these; a lease says which.
  std::vector<std::vector<Place>> buffers;
  // For a put:
  PutVersion version;
  bool in_place = false;
  std::uint64_t put_at = 0;  ///< The directory's revision when it began.
  // For a share:
  std::vector<std::string> unmatched_overrides;

  /// A put is offered once, under its manifest's number.
  [[nodiscard]] PublicationId publication() const { return PublicationId(id); }
  /// `guess` is where the key may start, such as where it does in another rank's manifest.
  [[nodiscard]] std::span<const Entry> find(std::string_view key, std::size_t guess = 0) const;
};

/// A selection as the numbers that messages hold, and back. The result is yet to be validated.
Shape flatten(const layout::Selection& selection);
layout::Selection unflatten(const Shape& numbers, bool flat);

Bytes encode(const Manifest& manifest);
/// Refuses a manifest that is not consistent in itself.
Manifest decode_manifest(ByteSpan bytes);

}  // namespace shardwire::engine
