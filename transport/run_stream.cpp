#include "transport/run_stream.hpp"

#include <algorithm>

#include "layout/host_copy.hpp"

namespace shardwire::transport {
namespace {

using layout::Side;

Side opposite(Side side) {
  return side == Side::Source ? Side::Destination : Side::Source;
}

}  // namespace

void RunStream::add(std::byte* base, const StridedCopy& copy) {
  const Piece& piece = pieces_.emplace_back(Piece{base, layout::packed(copy, opposite(side_), 0)});
  size_ += layout::total_bytes(piece.copy);
  runs_ += layout::count_runs(piece.copy);
}

layout::RunCursor& RunStream::cursor() {
  if (!cursor_) return cursor_.emplace(pieces_.front().copy);
  return cursor_->done() ? cursor_.emplace(pieces_[++piece_].copy) : *cursor_;
}

std::span<iovec> RunStream::peek() {
  iovecs_.clear();
  layout::RunCursor ahead = cursor();
  for (std::size_t piece = piece_; iovecs_.size() < kMaxIovecs; ahead.advance(ahead.length())) {
    if (ahead.done()) {
      if (++piece == pieces_.size()) break;
      ahead = layout::RunCursor(pieces_[piece].copy);
    }
    const std::int64_t offset =
        side_ == Side::Source ? ahead.source_offset() : ahead.destination_offset();
    iovecs_.push_back({pieces_[piece].base + offset, static_cast<std::size_t>(ahead.length())});
  }
  return iovecs_;
}

void RunStream::skip(std::int64_t bytes) {
  position_ += bytes;
  while (bytes > 0) {
    layout::RunCursor& at = cursor();
    const std::int64_t step = std::min(bytes, at.length());
    at.advance(step);
    bytes -= step;
  }
}

void RunStream::exchange(std::span<std::byte> buffer, bool large) {
  position_ += std::ssize(buffer);
  while (!buffer.empty()) {
    StridedCopy copy = cursor().take(std::ssize(buffer));
    std::byte* memory = pieces_[piece_].base;
    if (side_ == Side::Source) {
      copy.destination_offset = 0;
      layout::copy_on_host(copy, memory, buffer.data());
    } else {
      copy.source_offset = 0;
      layout::copy_on_host(copy, buffer.data(), memory,
                           large ? layout::Reuse::Later : layout::Reuse::Soon);
    }
    buffer = buffer.subspan(layout::total_bytes(copy));
  }
}

}  // namespace shardwire::transport
