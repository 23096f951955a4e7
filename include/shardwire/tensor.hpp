#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardwire/device.hpp"
#include "shardwire/dtype.hpp"
#include "shardwire/export.h"
#include "shardwire/slice.hpp"

namespace shardwire {

/// The dim order of the tensor that a reader gets when it brings no destination.
enum class MemoryFormat : std::uint8_t {
  Contiguous = 0,
  ChannelsLast = 1,  ///< Dim 1 varies fastest. For 4 or 5 dims.
  Preserve = 2,      ///< The order of the source's strides.
};

/// Only Strided can be moved; the others exist to be refused by name.
enum class TensorLayout : std::uint8_t {
  Strided = 0,
  SparseCoo = 1,
  SparseCsr = 2,
  SparseCsc = 3,
  SparseBsr = 4,
  SparseBsc = 5,
};

/// Published with a tensor and handed back to its readers.
struct TensorProperties {
  MemoryFormat memory_format = MemoryFormat::Contiguous;
  bool requires_grad = false;
  bool pinned = false;
  TensorLayout layout = TensorLayout::Strided;

  bool operator==(const TensorProperties&) const = default;
};

/// The words in which a framework keeps track of a tensor. With them, a volume notices that memory
/// has been freed or written to while it was on offer. They must last as long as the view's owner.
struct Tracking {
  /// Holds `storage_data` for as long as the tensor's storage is neither freed nor moved.
  const void* const* storage = nullptr;
  const void* storage_data = nullptr;
  std::int64_t storage_bytes = 0;
  /// Counts in-place writes, perhaps to other views of the storage too. A read adds one.
  std::uint32_t* storage_writes = nullptr;
  /// Counts those to this tensor alone, if it is wrapped in one with a count of its own.
  std::uint32_t* tensor_writes = nullptr;

  /// Whether the storage has been freed or moved since. False if it is not tracked.
  [[nodiscard]] bool has_moved() const {
    return storage != nullptr && __atomic_load_n(storage, __ATOMIC_RELAXED) != storage_data;
  }
};

/// Strided memory, on the host or on a GPU: `device_of(data)` tells which.
struct SHARDWIRE_API TensorView {
  void* data = nullptr;  ///< The element at index 0 of every dim.
  DType dtype = DType::UInt8;
  Shape shape{};
  Shape strides{};  ///< In elements. Empty means row-major.
  TensorProperties properties{};
  /// Held for as long as the memory is in use. Without it, the caller keeps the memory alive.
  std::shared_ptr<void> owner{};
  Tracking tracking{};

  [[nodiscard]] std::int64_t num_elements() const;
  /// Of the elements alone, without any gaps that the strides leave.
  [[nodiscard]] std::int64_t num_bytes() const;
};

/// A row-major tensor of zeros that owns its memory.
SHARDWIRE_API TensorView allocate_tensor(const Shape& shape, DType dtype);
SHARDWIRE_API TensorView allocate_tensor(const Shape& shape, DType dtype, Device device);

/// Says that `tensor` is `slice` of `key`. The tensor has the slice's local shape.
struct Part {
  std::string key{};
  TensorView tensor{};
  AnySlice slice{};
  /// A source with a slice needs it. A destination that has it is checked against the source.
  std::optional<Shape> global_shape{};
  /// For `share`: copy this part at each publish, because it changes outside `update`. Ranks may
  /// differ in it, as in BatchNorm's statistics, and it is read from the lowest.
  bool snapshot = false;
  /// For `share`: copy it too, but only because the tensor was made for this one publish.
  bool temporary = false;
  /// For `subscribe`: the key to read if the source lacks `key`, as a tied model lacks its head.
  std::string fallback_key{};
  /// For `subscribe`: the parts include all of this one's layer. A strict pull fails if the source
  /// has more in that layer, such as a bias or a scale.
  bool whole_layer = false;
  /// For `subscribe`: it has no `tensor`. Its slice is staged, and given to
  /// `SubscribeOptions::load`.
  bool staged = false;
};

/// Whether a key holds a tensor, or bytes from `Volume::put_bytes`.
enum class ValueKind : std::uint8_t { Tensor = 0, Bytes = 1 };

}  // namespace shardwire
