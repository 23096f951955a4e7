#include "datapath/memory/arena.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <optional>
#include <set>
#include <utility>

#include "core/checked.hpp"
#include "gpu/devices.hpp"

namespace shardwire::datapath {
namespace {

/// The most memory that one small block keeps from being freed. On the host that is one huge page.
/// A GPU's slabs take far longer to make and to import.
constexpr std::int64_t kSmallHostSlab = 2 * kMiB;
constexpr std::int64_t kSmallGpuSlab = 64 * kMiB;
constexpr std::int64_t kFewestBlocksInSlab = 8;
/// The same for blocks of all sizes, once the process has many slabs.
constexpr std::int64_t kLargestSharedSlab = 256 * kMiB;

/// Each slab costs its process a file descriptor, and each reader on the host a mapping.
std::uint64_t most_small_slabs(const Transports& transports) {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  return std::min<std::uint64_t>(
      {files.rlim_cur / 4, 2048, transports.preferred_first.front()->most_allocations()});
}

/// Blocks of one class are within a factor of four of each other, or all within 4 KiB.
int size_class(std::int64_t size) {
  const auto pages = static_cast<std::uint64_t>((size - 1) / (4 * kKiB));
  return static_cast<int>(std::bit_width(pages) + 1) / 2;
}

}  // namespace

/// Best fit, with neighbouring free ranges joined.
class Arena::Slab : Immovable {
 public:
  explicit Slab(std::shared_ptr<Region> region) : region_(std::move(region)) {
    add(0, region_->size());
    ++count();
  }
  ~Slab() { --count(); }

  /// Of all arenas in this process.
  static std::atomic<std::uint64_t>& count() {
    static std::atomic<std::uint64_t> slabs = 0;
    return slabs;
  }

  [[nodiscard]] const std::shared_ptr<Region>& region() const { return region_; }

  std::optional<std::int64_t> take(std::int64_t size) {
    const std::lock_guard lock(mutex_);
    const auto fit = by_size_.lower_bound({size, 0});
    if (fit == by_size_.end()) return {};
    const auto [available, offset] = *fit;
    remove(offset, available);
    if (available > size) add(offset + size, available - size);
    return offset;
  }

  void give_back(std::int64_t offset, std::int64_t size) {
    const std::lock_guard lock(mutex_);
    if (const auto after = by_offset_.find(offset + size); after != by_offset_.end()) {
      size += after->second;
      remove(after->first, after->second);
    }
    if (auto before = by_offset_.lower_bound(offset); before != by_offset_.begin()) {
      if (const auto [start, length] = *--before; start + length == offset) {
        remove(start, length);
        offset = start;
        size += length;
      }
    }
    add(offset, size);
  }

 private:
  void add(std::int64_t offset, std::int64_t size) {
    by_offset_.emplace(offset, size);
    by_size_.emplace(size, offset);
  }
  void remove(std::int64_t offset, std::int64_t size) {
    by_offset_.erase(offset);
    by_size_.erase({size, offset});
  }

  std::shared_ptr<Region> region_;
  std::mutex mutex_;
  std::map<std::int64_t, std::int64_t> by_offset_;
  std::set<std::pair<std::int64_t, std::int64_t>> by_size_;
};

Arena::Arena(std::shared_ptr<Transports> transports, Access access, std::int64_t smallest_slab,
             Device device)
    : transports_(std::move(transports)),
      access_(access),
      smallest_slab_(smallest_slab),
      device_(device) {}

Block Arena::allocate(std::int64_t size) {
  size = round_up(std::max<std::int64_t>(size, 1), kCacheLineBytes);
  const auto block_in = [size](const std::shared_ptr<Slab>& slab, std::int64_t offset) {
    const auto give_back = [slab, offset, size](Region*) { slab->give_back(offset, size); };
    return Block{{slab->region().get(), give_back}, offset};
  };

  const std::lock_guard lock(mutex_);
  auto& alike = shared_[size_class(size)];
  std::int64_t reserved = 0;
  for (std::size_t i = alike.size(); i-- > 0;) {
    const auto slab = alike[i].lock();
    if (!slab) continue;
    if (const auto offset = slab->take(size)) return block_in(slab, *offset);
    reserved += slab->region()->size();
  }

  const bool many = Slab::count() >= most_small_slabs(*transports_);
  const std::int64_t small_slab = device_.is_gpu() ? kSmallGpuSlab : kSmallHostSlab;
  const bool shared = many || size <= small_slab / kFewestBlocksInSlab;
  // Each slab doubles its class, so that a small arena stays small.
  const std::int64_t wanted =
      std::clamp(reserved, smallest_slab_, many ? kLargestSharedSlab : small_slab);
  const auto slab = add_slab(shared ? std::max(size, wanted) : size);
  if (shared) {
    std::erase_if(alike, [](const auto& weak) { return weak.expired(); });
    alike.push_back(slab);
    if (slab->region()->size() == smallest_slab_) spare_ = slab;
  }
  slab->take(size);
  return block_in(slab, 0);
}

std::shared_ptr<Arena::Slab> Arena::add_slab(std::int64_t size) {
  size = round_up(size, device_.is_gpu() ? kGpuPageBytes : 4 * kKiB);
  auto slab = std::make_shared<Slab>(allocate_region(transports_, size, access_, device_));
  std::erase_if(slabs_, [](const auto& entry) { return entry.second.expired(); });
  slabs_.emplace(slab->region()->data(), slab);
  return slab;
}

std::shared_ptr<Region> Arena::find(const std::byte* data, std::int64_t size) const {
  const std::lock_guard lock(mutex_);
  auto entry = slabs_.upper_bound(data);
  if (entry == slabs_.begin()) return nullptr;
  const auto slab = (--entry)->second.lock();
  if (!slab || data - entry->first > slab->region()->size() - size) return nullptr;
  return slab->region();
}

void Arena::release_idle() {
  std::shared_ptr<Slab> freed;
  const std::lock_guard lock(mutex_);
  freed.swap(spare_);
}

std::int64_t Arena::reserved_bytes() const {
  const std::lock_guard lock(mutex_);
  std::int64_t reserved = 0;
  for (const auto& [start, weak] : slabs_) {
    if (const auto slab = weak.lock()) reserved += slab->region()->size();
  }
  return reserved;
}

}  // namespace shardwire::datapath
