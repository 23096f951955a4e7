#include "engine/memory/checked_part.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <condition_variable>
#include <cstdlib>
#include <map>
#include <mutex>
#include <numeric>

#include "core/concurrency/thread.hpp"
#include "core/fail.hpp"
#include "core/tensor/convert.hpp"
#include "core/tensor/tensor.hpp"
#include "core/text.hpp"
#include "engine/memory/views.hpp"
#include "engine/records/record_keys.hpp"
#include "gpu/gather.hpp"
#include "gpu/memory.hpp"
#include "layout/copies.hpp"
#include "layout/host_copy.hpp"
#include "layout/run_cursor.hpp"

namespace shardwire::engine {
namespace {

constexpr std::int64_t kPieceBytes = 2 * kMiB;

std::vector<std::size_t> dim_order_for(const Part& part, std::size_t rank) {
  const MemoryFormat format = part.tensor.properties.memory_format;
  std::vector<std::size_t> order(rank);
  std::iota(order.begin(), order.end(), 0);
  if (format == MemoryFormat::ChannelsLast) {
    if (rank != 4 && rank != 5) invalid("channels-last needs 4 or 5 dims, not {}", rank);
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  }
  const Shape& strides = part.tensor.strides;
  if (format == MemoryFormat::Preserve && strides.size() == rank &&
      std::ranges::count(strides, 0) == 0) {
    // Where strides tie, the dim of one element is the faster.
    std::ranges::stable_sort(order, std::greater{}, [&](std::size_t dim) {
      return std::pair(std::abs(strides[dim]), part.tensor.shape[dim] > 1);
    });
  }
  return std::ranges::is_sorted(order) ? std::vector<std::size_t>{} : order;
}

CheckedPart check_unnamed(const Part& part, ValueKind kind) {
  if (part.staged) invalid("only a subscription takes a staged part");
  const bool whole = std::holds_alternative<Whole>(part.slice);
  if (!whole && !part.global_shape) invalid("a slice needs the tensor's global shape");
  CheckedPart checked{.view = footprint_of(part.tensor)};
  Form& form = checked.form;
  form.type = {kind, part.tensor.dtype, part.global_shape.value_or(part.tensor.shape)};
  count_bytes(form.type.shape, form.type.dtype);
  form.properties = part.tensor.properties;
  form.shard = {layout::select(part.slice, form.type.shape), 0, checked.view.strides};
  if (const Shape local = layout::local_shape(form.shard.selection); local != part.tensor.shape) {
    invalid("the tensor has shape {}, but the slice {} of {} has shape {}",
            format_shape(part.tensor.shape), layout::to_string(form.shard.selection),
            format_shape(form.type.shape), format_shape(local));
  }
  form.dim_order = dim_order_for(part, form.type.shape.size());
  return checked;
}

/// A piece of a snapshot. Its destination offsets count in elements of the source's size.
struct SnapshotPiece {
  const Snapshot* snapshot;
  StridedCopy copy;

  /// False if a cast has overflowed.
  [[nodiscard]] bool take(layout::Reuse reuse) const {
    const auto* checked = std::bit_cast<const std::byte*>(snapshot->view->address);
    const DType to = snapshot->form->type.dtype;
    if (snapshot->from == to) {
      layout::copy_on_host(copy, checked, snapshot->destination, reuse);
      return true;
    }
    const std::int64_t from_size = snapshot->view->element_size;
    const auto to_size = static_cast<std::int64_t>(element_size(to));
    for (layout::RunCursor run(copy); !run.done(); run.advance(run.length())) {
      std::byte* destination =
          snapshot->destination + (run.destination_offset() / from_size * to_size);
      if (!convert_floats(checked + run.source_offset(), snapshot->from, destination, to,
                          run.length() / from_size)) {
        return false;
      }
    }
    return true;
  }
};

/// Pieces that any thread may help with. A helper that comes late finds none left.
struct Work {
  std::vector<SnapshotPiece> pieces;
  layout::Reuse reuse = layout::Reuse::Soon;
  std::atomic<std::size_t> next = 0;
  std::atomic<const Snapshot*> overflowed = nullptr;
  std::mutex mutex;
  std::condition_variable finished;
  std::size_t done = 0;

  void help() {
    std::size_t taken = 0;
    for (std::size_t i = next++; i < pieces.size(); i = next++, ++taken) {
      if (!pieces[i].take(reuse)) overflowed = pieces[i].snapshot;
    }
    const std::lock_guard lock(mutex);
    done += taken;
    finished.notify_all();
  }
};

}  // namespace

std::int64_t CheckedPart::store_as(DType dtype) {
  form.type.dtype = dtype;
  const bool ordered = form.dim_order.size() == view.shape.size();
  form.shard.strides = dense_strides(view.shape, static_cast<std::int64_t>(element_size(dtype)),
                                     ordered ? form.dim_order : std::vector<std::size_t>{});
  return count_bytes(view.shape, dtype);
}

CheckedPart check_part(const Part& part, ValueKind kind) {
  record_keys::check(part.key, "key");
  try {
    return check_unnamed(part, kind);
  } catch (const Error& error) {
    throw in_context(fmt::format("cannot publish '{}'", part.key), error);
  }
}

const Snapshot* copy_and_cast(std::span<const Snapshot> snapshots, net::Reactor& reactor) {
  const auto work = std::make_shared<Work>();
  std::map<Device, std::vector<gpu::Copy>> on_gpus;
  std::map<Device, std::vector<const Snapshot*>> snapshots_on;
  std::int64_t bytes = 0;
  for (const Snapshot& snapshot : snapshots) {
    const layout::Footprint& view = *snapshot.view;
    Shape strides = snapshot.form->shard.strides;
    const auto stored_size = static_cast<std::int64_t>(element_size(snapshot.form->type.dtype));
    for (std::int64_t& stride : strides) stride = stride / stored_size * view.element_size;
    const StridedCopy copy =
        layout::copy_between(view.shape, view.element_size, view.strides, strides);
    if (const Device device = device_of(view); device.is_gpu()) {
      const auto* first = std::bit_cast<const std::byte*>(view.address);
      // A kernel that strays would end all use of the GPU in this process.
      const layout::Extent read = layout::extent(copy, layout::Side::Source);
      gpu::find_allocation(first + read.begin, read.size());
      on_gpus[device].push_back(
          {first, snapshot.destination, copy, snapshot.from, snapshot.form->type.dtype});
      snapshots_on[device].push_back(&snapshot);
      continue;
    }
    bytes += layout::total_bytes(copy);
    for (layout::RunCursor cursor(copy); !cursor.done();) {
      work->pieces.push_back({&snapshot, cursor.take(kPieceBytes)});
    }
  }
  for (auto& [device, copies] : on_gpus) {
    const auto overflowed = gpu::run_checked_copies(device, copies);
    if (overflowed) return snapshots_on[device][*overflowed];
  }

  if (bytes >= kLargerThanCaches) work->reuse = layout::Reuse::Later;
  const std::int64_t threads = std::min<std::int64_t>(usable_processors(), bytes / kPieceBytes);
  // One reactor thread at least stays free to answer readers.
  for (std::int64_t i = 1; i < std::min<std::int64_t>(threads, reactor.threads()); ++i) {
    reactor.post([work] { work->help(); });
  }
  work->help();
  std::unique_lock lock(work->mutex);
  work->finished.wait(lock, [&] { return work->done == work->pieces.size(); });
  return work->overflowed;
}

void take_snapshots(std::span<const Snapshot> snapshots, net::Reactor& reactor) {
  const Snapshot* overflowed = copy_and_cast(snapshots, reactor);
  if (overflowed == nullptr) return;
  invalid(
      "cannot publish '{}' as {}: it has a finite value that would become infinity; keep its "
      "type with dtype_overrides, or use bfloat16",
      overflowed->key, to_string(overflowed->form->type.dtype));
}

}  // namespace shardwire::engine
