// A delta holds new values for some of a slot's bytes, as records in order of their places. A
// record is a varint, perhaps a second one, and the values. The first is twice the gap since the
// last record, plus 1 if the second follows. That is the length, which is otherwise the same as
// before.
#pragma once

#include <span>
#include <vector>

#include "core/bytes.hpp"
#include "datapath/delta/changes.hpp"
#include "gpu/kernels/delta.hpp"
#include "shardwire/strided_copy.hpp"

namespace shardwire::datapath {

class DeltaEncoder {
 public:
  /// Of all that `changes` has marked since its first `bases` bases. With no `slot`, it only
  /// leaves room for the values.
  DeltaEncoder(const Changes& changes, std::size_t bases, const std::byte* slot,
               std::span<std::byte> out);

  /// Adds the marked elements of the copy that filled the slot's next bytes. `source` tells only
  /// which marks those have, and is not read.
  void add(const StridedCopy& copy, const std::byte* source);
  /// False if the delta does not fit.
  [[nodiscard]] bool fits() const { return fits_; }
  [[nodiscard]] std::int64_t size() const { return size_; }

 private:
  struct Run {
    std::int64_t in_slot;
    std::int64_t in_extent;
    std::int64_t length;
  };

  void add_marked(const Run& run, const ChangeMap::Extent& extent);
  void write(std::int64_t offset, std::int64_t length);

  const ChangeMap& map_;
  std::vector<const std::uint64_t*> bitmaps_;
  const std::byte* slot_;
  std::span<std::byte> out_;
  std::int64_t added_ = 0;  ///< Of the slot.
  std::int64_t size_ = 0;
  std::int64_t last_end_ = 0;
  std::int64_t last_length_ = 0;
  bool fits_ = true;
};

class DeltaDecoder {
 public:
  explicit DeltaDecoder(std::span<const std::byte> delta);

  /// Writes the values for the slot's next `length` bytes to `destination`, which stands for those
  /// bytes, unless that is null. If there are `marks`, it sets them, counting from `marks_offset`.
  void patch(std::byte* destination, std::int64_t length, layout::Marks marks,
             std::int64_t marks_offset);
  [[nodiscard]] bool done() const { return left_ == 0; }

 private:
  void next_record();

  ByteSpan rest_;
  std::uint64_t gap_ = 0;   ///< Until the next value.
  std::uint64_t left_ = 0;  ///< Of the record's values.
  std::uint64_t length_ = 0;
};

/// What a GPU's threads need to share the work on a delta. Refuses one that is damaged, or that
/// reaches beyond `slot_bytes`.
std::vector<gpu::DeltaCheckpoint> checkpoints_of(std::span<const std::byte> delta,
                                                 std::int64_t slot_bytes);

}  // namespace shardwire::datapath
