#include "gpu/digest.hpp"

#include <bit>
#include <vector>

#include "gpu/launch.hpp"
#include "gpu/moves.hpp"
#include "layout/copies.hpp"

namespace shardwire::gpu {
namespace {

void queue_digests(Queue& queue, std::span<const PlacedBytes> all, std::span<std::uint64_t> sums) {
  std::byte* there = queue.upload(sums);
  queue.launch(Kernel::Digest, plan_digests(all, std::bit_cast<std::uint64_t>(there)));
  queue.copy(sums.data(), there, sums.size_bytes());
}

/// The pieces are gathered first, so that a record's place is a plain offset.
void queue_delta(Queue& queue, const Delta& delta, bool patches, std::uint64_t& digest) {
  std::byte* slot = queue.reserve(delta.slot_bytes);
  std::vector<Copy> copies;
  copies.reserve(delta.pieces.size());
  for (const PlacedBytes& piece : delta.pieces) copies.push_back({piece.data, slot, piece.copy});
  queue.launch(Kernel::Move, plan_moves(copies));

  std::byte* records = queue.upload(delta.records);
  const DeltaJob job{.checkpoints = std::bit_cast<std::uint64_t>(queue.upload(delta.checkpoints)),
                     .delta = std::bit_cast<std::uint64_t>(records),
                     .slot = std::bit_cast<std::uint64_t>(slot),
                     .count = static_cast<std::uint32_t>(delta.checkpoints.size()),
                     .patches = patches};
  queue.launch(Kernel::Delta, std::vector{job}, groups_of(job.count, kBlockThreads));
  if (patches) {
    copies.clear();
    for (const PlacedBytes& piece : delta.pieces) {
      copies.push_back({slot, piece.data, layout::reversed(piece.copy)});
    }
    queue.launch(Kernel::Move, plan_moves(copies));
  }
  const PlacedBytes whole{slot, {.run_length = delta.slot_bytes}};
  queue_digests(queue, {&whole, 1}, {&digest, 1});
  if (!patches) queue.copy(delta.records.data(), records, delta.records.size());
}

std::uint64_t run_delta(Device device, const Delta& delta, bool patches) {
  std::uint64_t digest = 0;
  if (delta.records.empty()) {
    add_digests(device, delta.pieces, {&digest, 1});
  } else {
    Queue::run(device, [&](Queue& queue) { queue_delta(queue, delta, patches, digest); });
  }
  return digest;
}

}  // namespace

void add_digests(Device device, std::span<const PlacedBytes> all, std::span<std::uint64_t> sums) {
  if (all.empty()) return;
  Queue::run(device, [&](Queue& queue) { queue_digests(queue, all, sums); });
}

void add_hashes(Device device, std::span<const Window> windows, std::uint32_t first_tag,
                std::span<std::uint64_t> sums) {
  if (windows.empty()) return;
  Queue::run(device, [&](Queue& queue) {
    std::byte* there = queue.upload(sums);
    const HashJob job{.windows = std::bit_cast<std::uint64_t>(queue.upload(windows)),
                      .sums = std::bit_cast<std::uint64_t>(there),
                      .count = static_cast<std::uint32_t>(windows.size()),
                      .first_tag = first_tag};
    queue.launch(Kernel::Hash, std::vector{job}, groups_of(job.count, kBlockThreads));
    queue.copy(sums.data(), there, sums.size_bytes());
  });
}

std::uint64_t fill_delta(Device device, const Delta& delta) {
  return run_delta(device, delta, false);
}

std::uint64_t apply_delta(Device device, const Delta& delta) {
  return run_delta(device, delta, true);
}

}  // namespace shardwire::gpu
