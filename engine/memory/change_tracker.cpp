#include "engine/memory/change_tracker.hpp"

#include <algorithm>
#include <utility>

#include "gpu/gather.hpp"
#include "gpu/memory.hpp"

namespace shardwire::engine {
namespace {

constexpr std::int64_t kWordBytes = sizeof(std::uint64_t);

void fetch_marks(Device device, std::byte* from, std::span<std::uint64_t> bitmap) {
  gpu::with_bounce_buffer(device, [&](std::byte* on_host, std::byte*) {
    for (std::int64_t first = 0; first < std::ssize(bitmap);
         first += gpu::kBounceBytes / kWordBytes) {
      const std::int64_t count =
          std::min(std::ssize(bitmap) - first, gpu::kBounceBytes / kWordBytes);
      gpu::copy_bytes(device, on_host, from + (first * kWordBytes), count * kWordBytes);
      const auto* words = reinterpret_cast<const std::uint64_t*>(on_host);
      for (std::int64_t i = 0; i < count; ++i) {
        if (words[i] != 0) bitmap[first + i] = words[i];
      }
    }
  });
  gpu::clear(device, from, std::ssize(bitmap) * kWordBytes);
}

}  // namespace

std::int64_t marked_unit(DType dtype) {
  return std::min(static_cast<std::int64_t>(element_size(dtype)), kWordBytes);
}

void ChangeTracker::begin(std::span<Snapshot> snapshots) {
  std::vector<datapath::ChangeMap::Extent> extents;
  extents.reserve(snapshots.size());
  for (const Snapshot& snapshot : snapshots) {
    extents.push_back(
        {snapshot.destination, snapshot.form->bytes(), marked_unit(snapshot.form->type.dtype)});
  }
  const auto map = std::make_shared<const datapath::ChangeMap>(std::move(extents));
  const std::optional<std::uint64_t> base = std::exchange(version_, {});
  changes_ = base ? std::make_shared<datapath::Changes>(map, *base, *changes_)
                  : std::make_shared<datapath::Changes>(map);
  destinations_.resize(snapshots.size());
  for (std::size_t i = 0; i < snapshots.size(); ++i) {
    Snapshot& snapshot = snapshots[i];
    snapshot.before = std::exchange(destinations_[i], snapshot.destination);
    if (!base) continue;
    const auto& extent = *map->find(snapshot.destination, 1);
    snapshot.marks = changes_->marks_of(extent);
    const Device device = shardwire::device_of(snapshot.destination);
    if (!device.is_gpu()) continue;
    std::shared_ptr<std::byte>& bitmap = on_gpus_[device];
    if (!bitmap) bitmap = gpu::allocate(device, map->words() * kWordBytes);
    snapshot.marks.words = reinterpret_cast<std::uint64_t*>(bitmap.get()) + extent.first_word;
  }
}

std::shared_ptr<const datapath::Changes> ChangeTracker::finish(std::uint64_t version) {
  for (const auto& [device, bitmap] : on_gpus_) {
    if (changes_->bases().empty()) break;
    fetch_marks(device, bitmap.get(), std::span(changes_->bitmap(0), changes_->map().words()));
  }
  version_ = version;
  return changes_;
}

}  // namespace shardwire::engine
