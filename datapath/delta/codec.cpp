#include "datapath/delta/codec.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "core/varint.hpp"
#include "layout/copies.hpp"
#include "layout/run_cursor.hpp"

namespace shardwire::datapath {
namespace {

using layout::kMarksPerWord;

/// Of two varints that count within a slot.
constexpr std::int64_t kLongestHeader = 8;
/// With more of a word's elements marked, their places would cost about as much as the others.
constexpr int kMostMarkedSingly = 24;

/// What one thread of a GPU takes of a delta. Its checkpoint adds a 16th to that.
constexpr std::uint32_t kCheckpointDistance = 256;

std::byte* put_varint(std::byte* out, std::uint64_t number) {
  for (; number >= 0x80; number >>= 7U) *out++ = static_cast<std::byte>(number | 0x80U);
  *out = static_cast<std::byte>(number);
  return out + 1;
}

/// Nearly all are one element, and a known length makes `memcpy` a move.
void copy_values(std::byte* to, const void* from, std::size_t length) {
  if (length == 2) {
    std::memcpy(to, from, 2);
  } else if (length == 1) {
    std::memcpy(to, from, 1);
  } else {
    std::memcpy(to, from, length);
  }
}

}  // namespace

DeltaEncoder::DeltaEncoder(const Changes& changes, std::size_t bases, const std::byte* slot,
                           std::span<std::byte> out)
    : map_(changes.map()), slot_(slot), out_(out) {
  for (std::size_t base = 0; base < bases; ++base) bitmaps_.push_back(changes.bitmap(base));
}

void DeltaEncoder::add(const StridedCopy& copy, const std::byte* source) {
  const layout::Extent read = layout::extent(copy, layout::Side::Source);
  const ChangeMap::Extent* extent = map_.find(source + read.begin, read.size());
  for (layout::RunCursor run(copy); fits_ && !run.done(); run.advance(run.length())) {
    if (extent == nullptr) {
      write(added_, run.length());
    } else {
      add_marked({added_, source + run.source_offset() - extent->data, run.length()}, *extent);
    }
    added_ += run.length();
  }
}

void DeltaEncoder::add_marked(const Run& run, const ChangeMap::Extent& extent) {
  const int shift = std::countr_zero(static_cast<std::uint64_t>(extent.unit));
  const std::int64_t first = run.in_extent >> shift;
  const std::int64_t end = (run.in_extent + run.length + extent.unit - 1) >> shift;
  const auto write_elements = [&](std::int64_t element, std::int64_t count) {
    const std::int64_t from = std::max<std::int64_t>((element << shift) - run.in_extent, 0);
    const std::int64_t to = std::min(((element + count) << shift) - run.in_extent, run.length);
    write(run.in_slot + from, to - from);
  };
  for (std::int64_t word = first / kMarksPerWord; word * kMarksPerWord < end; ++word) {
    std::uint64_t bits = 0;
    // A worker that reshares may be marking its next tensor in the same word.
    for (const std::uint64_t* bitmap : bitmaps_) {
      bits |= __atomic_load_n(bitmap + extent.first_word + word, __ATOMIC_RELAXED);
    }
    if (bits == 0) continue;
    bits &= layout::bits_between(word, first, end);
    // A quick look first: few words have two neighbours marked, and the count may be a call.
    if ((bits & (bits >> 1U)) != 0 && std::popcount(bits) > kMostMarkedSingly) {
      write_elements(word * kMarksPerWord, kMarksPerWord);
      continue;
    }
    for (; bits != 0; bits &= bits - 1) {
      write_elements((word * kMarksPerWord) + std::countr_zero(bits), 1);
    }
  }
}

inline void DeltaEncoder::write(std::int64_t offset, std::int64_t length) {
  if (size_ + kLongestHeader + length > std::ssize(out_)) {
    fits_ = false;
    return;
  }
  const bool new_length = length != last_length_;
  std::byte* out =
      put_varint(out_.data() + size_, (2 * (offset - last_end_)) + (new_length ? 1 : 0));
  if (new_length) out = put_varint(out, length);
  if (slot_ != nullptr) copy_values(out, slot_ + offset, length);
  size_ = out + length - out_.data();
  last_end_ = offset + length;
  last_length_ = length;
}

DeltaDecoder::DeltaDecoder(std::span<const std::byte> delta)
    : rest_(reinterpret_cast<const std::uint8_t*>(delta.data()), delta.size()) {
  next_record();
}

inline void DeltaDecoder::next_record() {
  if (rest_.empty()) return;
  const std::uint64_t header = take_varint(rest_);
  if (header % 2 == 1) length_ = take_varint(rest_);
  if (length_ == 0 || length_ > rest_.size()) invalid("a delta is damaged");
  gap_ = header / 2;
  left_ = length_;
}

void DeltaDecoder::patch(std::byte* destination, std::int64_t length, layout::Marks marks,
                         std::int64_t marks_offset) {
  const auto end = static_cast<std::uint64_t>(length);
  std::uint64_t at = 0;
  while (!done() && gap_ < end - at) {
    at += gap_;
    gap_ = 0;
    const std::uint64_t count = std::min(left_, end - at);
    if (destination != nullptr) copy_values(destination + at, rest_.data(), count);
    if (marks.words != nullptr) {
      marks.set(marks_offset + static_cast<std::int64_t>(at), static_cast<std::int64_t>(count));
    }
    rest_ = rest_.subspan(count);
    at += count;
    left_ -= count;
    if (left_ == 0) next_record();
  }
  gap_ -= end - at;
}

std::vector<gpu::DeltaCheckpoint> checkpoints_of(std::span<const std::byte> delta,
                                                 std::int64_t slot_bytes) {
  ByteSpan rest(reinterpret_cast<const std::uint8_t*>(delta.data()), delta.size());
  std::vector<gpu::DeltaCheckpoint> all(1);
  gpu::DeltaCheckpoint at;
  while (!rest.empty()) {
    if (at.left == 0) {
      const std::uint64_t header = take_varint(rest);
      const std::uint64_t length = header % 2 == 1 ? take_varint(rest) : at.length;
      const auto room = static_cast<std::uint64_t>(slot_bytes - at.in_slot);
      if (length == 0 || length > rest.size() || (header / 2) + length > room) {
        invalid("a delta is damaged");
      }
      at.in_slot += header / 2;
      at.left = at.length = length;
    }
    const std::uint32_t count = std::min(at.left, kCheckpointDistance);
    rest = rest.subspan(count);
    at.in_delta = delta.size() - rest.size();
    at.in_slot += count;
    at.left -= count;
    if (rest.empty() || at.in_delta - all.back().in_delta >= kCheckpointDistance) all.push_back(at);
  }
  return all;
}

}  // namespace shardwire::datapath
