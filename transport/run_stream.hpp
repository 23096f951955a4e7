#pragma once

#include <sys/uio.h>

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/immovable.hpp"
#include "layout/copies.hpp"
#include "layout/run_cursor.hpp"

namespace shardwire::transport {

/// The most iovecs that one vectored system call takes.
inline constexpr std::size_t kMaxIovecs = 1024;

/// The bytes of several copies, on one side, as a single stream.
class RunStream : Immovable {
 public:
  explicit RunStream(layout::Side side) : side_(side) {}

  /// Adds a copy, not empty, whose offsets on this side count from `base`. Only before reading.
  void add(std::byte* base, const StridedCopy& copy);

  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] std::int64_t remaining() const { return size_ - position_; }
  [[nodiscard]] std::int64_t runs() const { return runs_; }

  /// The next contiguous runs, at most `kMaxIovecs` of them, without moving on.
  std::span<iovec> peek();
  void skip(std::int64_t bytes);
  /// Copies the next bytes between `buffer` and the memory, out of a source or into a destination.
  void exchange(std::span<std::byte> buffer, bool large);

 private:
  struct Piece {
    std::byte* base;
    StridedCopy copy;  ///< Dense on the other side, so that runs which touch on this one merge.
  };

  layout::RunCursor& cursor();

  layout::Side side_;
  std::vector<Piece> pieces_;
  std::int64_t size_ = 0;
  std::int64_t runs_ = 0;
  std::int64_t position_ = 0;
  std::size_t piece_ = 0;
  std::optional<layout::RunCursor> cursor_;
  std::vector<iovec> iovecs_;
};

}  // namespace shardwire::transport
