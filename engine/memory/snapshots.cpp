#include "engine/memory/snapshots.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <map>

#include "core/fail.hpp"
#include "core/tensor/convert.hpp"
#include "engine/memory/views.hpp"
#include "gpu/gather.hpp"
#include "gpu/memory.hpp"
#include "layout/copies.hpp"
#include "layout/host_copy.hpp"
#include "layout/run_cursor.hpp"

namespace shardwire::engine {
namespace {

constexpr std::int64_t kPieceBytes = 2 * kMiB;
/// So many are cast at a time before they are compared, which keeps them in the first cache.
constexpr std::int64_t kElementsCompared = 2048;

const std::byte* source_of(const Snapshot& snapshot) {
  return std::bit_cast<const std::byte*>(snapshot.view->address);
}

/// Its destination offsets count in elements of the source's size.
StridedCopy copy_for(const Snapshot& snapshot) {
  const layout::Footprint& view = *snapshot.view;
  Shape strides = snapshot.form->shard.strides;
  const auto stored_size = static_cast<std::int64_t>(element_size(snapshot.form->type.dtype));
  for (std::int64_t& stride : strides) stride = stride / stored_size * view.element_size;
  return layout::copy_between(view.shape, view.element_size, view.strides, strides);
}

/// Stores `count` elements from the destination's element `first` on. False if a cast overflows.
bool store_run(const Snapshot& snapshot, const std::byte* source, std::int64_t first,
               std::int64_t count) {
  const DType to = snapshot.form->type.dtype;
  const auto size = static_cast<std::int64_t>(element_size(to));
  if (snapshot.marks.words == nullptr) {
    return convert_floats(source, snapshot.from, snapshot.destination + (first * size), to, count);
  }
  const auto store = [&](const std::byte* values, std::int64_t at, std::int64_t elements) {
    layout::copy_and_mark({values, at * size, elements * size}, snapshot.before,
                          snapshot.destination, snapshot.marks);
  };
  if (snapshot.from == to) {
    store(source, first, count);
    return true;
  }
  alignas(kCacheLineBytes) std::array<std::byte, kElementsCompared * sizeof(double)> cast;
  for (std::int64_t at = first; at < first + count;) {
    const std::int64_t some =
        std::min(first + count - at, kElementsCompared - (at % kElementsCompared));
    const std::byte* from = source + ((at - first) * snapshot.view->element_size);
    if (!convert_floats(from, snapshot.from, cast.data(), to, some)) return false;
    store(cast.data(), at, some);
    at += some;
  }
  return true;
}

bool take_on_host(const Snapshot& snapshot, const StridedCopy& piece, layout::Reuse reuse) {
  if (snapshot.from == snapshot.form->type.dtype && snapshot.marks.words == nullptr) {
    layout::copy_on_host(piece, source_of(snapshot), snapshot.destination, reuse);
    return true;
  }
  const std::int64_t size = snapshot.view->element_size;
  for (layout::RunCursor run(piece); !run.done(); run.advance(run.length())) {
    if (!store_run(snapshot, source_of(snapshot) + run.source_offset(),
                   run.destination_offset() / size, run.length() / size)) {
      return false;
    }
  }
  return true;
}

gpu::Copy on_gpu(const Snapshot& snapshot, const std::byte* source, StridedCopy copy) {
  gpu::Copy made{source, snapshot.destination, std::move(copy), snapshot.from,
                 snapshot.form->type.dtype};
  made.marks = snapshot.marks.words;
  made.before = snapshot.before;
  // A complex number of 16 bytes has two marks.
  if (made.marks != nullptr && snapshot.view->element_size > 8) made.from = made.to = DType::Int64;
  return made;
}

bool upload_unpinned(const Snapshot& snapshot, const StridedCopy& copy) {
  bool overflowed = false;
  gpu::with_bounce_buffer(snapshot.upload_to, [&](std::byte* on_host, std::byte* on_device) {
    for (layout::RunCursor cursor(copy); !cursor.done() && !overflowed;) {
      const StridedCopy piece = cursor.take(gpu::kBounceBytes);
      layout::copy_on_host(layout::packed(piece, layout::Side::Destination, 0), source_of(snapshot),
                           on_host);
      gpu::Copy up = on_gpu(snapshot, on_device, layout::packed(piece, layout::Side::Source, 0));
      overflowed = gpu::run_checked_copies(snapshot.upload_to, {&up, 1}).has_value();
    }
  });
  return !overflowed;
}

/// A kernel that strays would end all use of the GPU in this process.
void check_allocated(const std::byte* base, const StridedCopy& copy) {
  const layout::Extent read = layout::extent(copy, layout::Side::Source);
  gpu::find_allocation(base + read.begin, read.size());
}

fp8::Comparison output_of(const Snapshot& snapshot) {
  return {std::bit_cast<std::uint64_t>(snapshot.marks.words),
          std::bit_cast<std::uint64_t>(snapshot.destination),
          std::bit_cast<std::uint64_t>(snapshot.before)};
}

}  // namespace

const Snapshot* copy_and_cast(std::span<const Snapshot> snapshots, net::Reactor& reactor) {
  std::vector<std::pair<const Snapshot*, StridedCopy>> on_host;
  std::map<Device, std::vector<gpu::Copy>> on_gpus;
  std::map<Device, std::vector<const Snapshot*>> snapshots_on;
  std::int64_t bytes = 0;
  for (const Snapshot& snapshot : snapshots) {
    const StridedCopy copy = copy_for(snapshot);
    const bool uploads = snapshot.upload_to.is_gpu();
    const Device device = uploads ? snapshot.upload_to : device_of(*snapshot.view);
    if (uploads && snapshot.pinned == nullptr) {
      if (!upload_unpinned(snapshot, copy)) return &snapshot;
    } else if (device.is_gpu()) {
      if (!uploads) check_allocated(source_of(snapshot), copy);
      on_gpus[device].push_back(
          on_gpu(snapshot, uploads ? snapshot.pinned : source_of(snapshot), copy));
      snapshots_on[device].push_back(&snapshot);
    } else {
      bytes += layout::total_bytes(copy);
      for (layout::RunCursor cursor(copy); !cursor.done();) {
        on_host.emplace_back(&snapshot, cursor.take(kPieceBytes));
      }
    }
  }
  for (auto& [device, copies] : on_gpus) {
    const auto overflowed = gpu::run_checked_copies(device, copies);
    if (overflowed) return snapshots_on[device][*overflowed];
  }

  const auto reuse = bytes >= kLargerThanCaches ? layout::Reuse::Later : layout::Reuse::Soon;
  std::atomic<const Snapshot*> overflowed = nullptr;
  reactor.run_in_parallel(on_host.size(), (bytes / kPieceBytes) - 1, [&](std::size_t i) {
    const auto& [snapshot, piece] = on_host[i];
    if (!take_on_host(*snapshot, piece, reuse)) overflowed = snapshot;
  });
  return overflowed;
}

void take_snapshots(std::span<const Snapshot> snapshots, net::Reactor& reactor) {
  const Snapshot* overflowed = copy_and_cast(snapshots, reactor);
  if (overflowed == nullptr) return;
  invalid(
      "cannot publish '{}' as {}: it has a finite value that would become infinity; keep its "
      "type with dtype_overrides, or use bfloat16",
      overflowed->key, to_string(overflowed->form->type.dtype));
}

std::vector<ShardMemory> memory_of(std::span<const QuantizedSnapshot> shards,
                                   std::span<const Snapshot> snapshots) {
  std::vector<ShardMemory> memory;
  memory.reserve(shards.size());
  for (const auto& [codes, scales] : shards) {
    ShardMemory& shard = memory.emplace_back();
    if (!codes) continue;
    const Snapshot& snapshot = snapshots[*codes];
    shard = {device_of(*snapshot.view), static_cast<std::uint64_t>(snapshot.view->address),
             output_of(snapshot), scales ? output_of(snapshots[*scales]) : fp8::Comparison{}};
    if (!shard.device.is_gpu()) continue;
    if (snapshot.view->address % snapshot.view->element_size != 0) {
      invalid("cannot quantise '{}': on a GPU, its elements must be aligned", snapshot.key);
    }
    check_allocated(source_of(snapshot), copy_for(snapshot));
  }
  return memory;
}

}  // namespace shardwire::engine
