#include "datapath/transfer/patching.hpp"

#include <algorithm>

#include "datapath/delta/codec.hpp"
#include "gpu/digest.hpp"
#include "layout/host_copy.hpp"

namespace shardwire::datapath {
namespace {

/// The digest of one such piece prefetches the next, so the scattered writes find it in the cache.
constexpr std::int64_t kPatchedAtOnce = 2 * kKiB;

std::byte* destination_of(const Step& step, const Step::Piece& piece) {
  return step.batch->list().destination(*piece.item).data;
}

/// The marks of a piece's destination, if there are any, and its offset in what they stand for.
std::pair<layout::Marks, std::int64_t> marks_of(const Step& step, const Step::Piece& piece) {
  const Changes* changes = step.batch->marked();
  if (changes == nullptr) return {};
  const std::byte* start = destination_of(step, piece);
  const layout::Extent written = layout::extent(piece.pattern->copy, layout::Side::Destination);
  const ChangeMap::Extent* extent = changes->map().find(start + written.begin, written.size());
  if (extent == nullptr) return {};
  return {changes->marks_of(*extent), start - extent->data};
}

std::uint64_t patch_on_host(const Step& step, std::span<const std::byte> delta) {
  DeltaDecoder decoder(delta);
  std::uint64_t digest = 0;
  for (const Step::Piece& piece : step.pieces) {
    const auto [marks, marks_offset] = marks_of(step, piece);
    std::byte* start = destination_of(step, piece);
    for (layout::RunCursor run(piece.pattern->unpacked); !run.done();) {
      const std::int64_t length = std::min(run.length(), kPatchedAtOnce);
      std::byte* values = start + run.destination_offset();
      decoder.patch(values, length, marks, marks_offset + run.destination_offset());
      digest += layout::digest_run(values, length, piece.slot_offset + run.source_offset());
      run.advance(length);
    }
  }
  return digest;
}

void mark_patched(const Step& step, std::span<const std::byte> delta) {
  DeltaDecoder decoder(delta);
  for (const Step::Piece& piece : step.pieces) {
    const auto [marks, offset] = marks_of(step, piece);
    for (layout::RunCursor run(piece.pattern->unpacked); !run.done(); run.advance(run.length())) {
      decoder.patch(nullptr, run.length(), marks, offset + run.destination_offset());
    }
  }
}

std::uint64_t patch_on_gpu(const Step& step, std::span<std::byte> delta) {
  const std::vector<gpu::DeltaCheckpoint> checkpoints = checkpoints_of(delta, step.wire_bytes);
  if (step.batch->marked() != nullptr) mark_patched(step, delta);
  std::vector<gpu::PlacedBytes> pieces;
  pieces.reserve(step.pieces.size());
  for (const Step::Piece& piece : step.pieces) {
    pieces.push_back({destination_of(step, piece), layout::reversed(piece.pattern->unpacked)});
    pieces.back().copy.destination_offset += piece.slot_offset;
  }
  return gpu::apply_delta(step.way->device, {pieces, step.wire_bytes, delta, checkpoints});
}

}  // namespace

std::uint64_t patch(const Step& step, std::span<std::byte> delta) {
  return step.way->device.is_gpu() ? patch_on_gpu(step, delta) : patch_on_host(step, delta);
}

void mark_all(const Step& step) {
  if (step.batch->marked() == nullptr) return;
  for (const Step::Piece& piece : step.pieces) {
    const auto [marks, offset] = marks_of(step, piece);
    if (marks.words == nullptr) continue;
    for (layout::RunCursor run(piece.pattern->unpacked); !run.done(); run.advance(run.length())) {
      marks.set(offset + run.destination_offset(), run.length());
    }
  }
}

}  // namespace shardwire::datapath
