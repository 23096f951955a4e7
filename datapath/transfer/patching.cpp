#include "datapath/transfer/patching.hpp"

#include <algorithm>

#include "datapath/delta/codec.hpp"
#include "gpu/gather.hpp"
#include "layout/host_copy.hpp"

namespace shardwire::datapath {
namespace {

/// The digest of one such piece prefetches the next, so the scattered writes find it in the cache.
constexpr std::int64_t kPatchedAtOnce = 2 * kKiB;
static_assert(kSlotBytes <= gpu::kBounceBytes);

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

/// Patches the destinations, or their copy in `gathered` if that is given, and returns the digest.
std::uint64_t patch_on_host(const Step& step, std::span<const std::byte> delta,
                            std::byte* gathered = nullptr) {
  DeltaDecoder decoder(delta);
  std::uint64_t digest = 0;
  for (const Step::Piece& piece : step.pieces) {
    const auto [marks, marks_offset] = marks_of(step, piece);
    std::byte* start = destination_of(step, piece);
    for (layout::RunCursor run(piece.pattern->unpacked); !run.done();) {
      const std::int64_t length = std::min(run.length(), kPatchedAtOnce);
      const std::int64_t in_slot = piece.slot_offset + run.source_offset();
      std::byte* values =
          gathered != nullptr ? gathered + in_slot : start + run.destination_offset();
      decoder.patch(values, length, marks, marks_offset + run.destination_offset());
      digest += layout::digest_run(values, length, in_slot);
      run.advance(length);
    }
  }
  return digest;
}

/// The digest is taken on the host, so the values come there, and go back if any has changed.
std::uint64_t patch_on_gpu(const Step& step, std::span<const std::byte> delta) {
  std::uint64_t digest = 0;
  gpu::with_bounce_buffer(step.way->device, [&](std::byte* on_host, std::byte* on_gpu) {
    std::vector<gpu::Copy> out;
    std::vector<gpu::Copy> back;
    for (const Step::Piece& piece : step.pieces) {
      std::byte* start = destination_of(step, piece);
      out.push_back({start, on_gpu + piece.slot_offset, layout::reversed(piece.pattern->unpacked)});
      back.push_back({on_gpu + piece.slot_offset, start, piece.pattern->unpacked});
    }
    gpu::run_copies(step.way->device, out);
    digest = patch_on_host(step, delta, on_host);
    if (!delta.empty()) gpu::run_copies(step.way->device, back);
  });
  return digest;
}

}  // namespace

std::uint64_t patch(const Step& step, std::span<const std::byte> delta) {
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
