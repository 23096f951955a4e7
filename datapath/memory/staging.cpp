#include "datapath/memory/staging.hpp"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "datapath/memory/generation.hpp"

namespace shardwire::datapath {
namespace {

std::int64_t allocated_bytes(Device device) {
  return device.is_gpu() ? kGpuSlotBytes : kMiB;
}

}  // namespace

StagingPool::StagingPool(std::shared_ptr<Transports> transports, Access access,
                         std::int64_t cap_bytes)
    : transports_(std::move(transports)),
      access_(access),
      cap_bytes_(cap_bytes),
      generations_(transports_, Access::Published, 4 * kKiB) {
  if (cap_bytes < kMiB) invalid("staging_bytes must be at least {}, not {}", kMiB, cap_bytes);
}

StagingPool::Slots& StagingPool::slots_on(Device device) {
  Slots& slots = slots_[device];
  if (slots.count == 0) slots.most = cap_bytes_ / allocated_bytes(device);
  return slots;
}

StagingPool::Slot StagingPool::try_take(Device device) {
  if (Slot slot = take_idle(device)) return slot;
  grow(device);
  return take_idle(device);
}

StagingPool::Slot StagingPool::take_idle(Device device) {
  const std::lock_guard lock(mutex_);
  auto& idle = slots_on(device).idle;
  if (idle.empty()) return nullptr;
  Memory* memory = idle.back().release();
  idle.pop_back();
  return {memory, [this, &idle](Memory* returned) {
            const std::lock_guard return_lock(mutex_);
            idle.emplace_back(returned);
          }};
}

bool StagingPool::may_grow(Device device) {
  const std::lock_guard lock(mutex_);
  const Slots& slots = slots_on(device);
  return slots.count == 0 || slots.count < slots.most;
}

void StagingPool::grow(Device device) {
  std::unique_lock lock(mutex_);
  Slots& slots = slots_on(device);
  if (slots.most == 0) {
    fail(ErrorCode::LimitExceeded, "a slot on a GPU takes {}, which is more than staging_bytes",
         format_bytes(kGpuSlotBytes));
  }
  if (slots.count >= slots.most) return;
  ++slots.count;
  lock.unlock();
  std::unique_ptr<Memory> made;
  const auto failure = attempt([&] { made = make(device); });
  lock.lock();
  if (made) {
    slots.idle.push_back(std::move(made));
    return;
  }
  // With no more memory to have or to lock, the slots that exist are all there is.
  slots.most = --slots.count;
  if (slots.count == 0) std::rethrow_exception(failure);
}

std::unique_ptr<StagingPool::Memory> StagingPool::make(Device device) {
  auto made = std::make_unique<Memory>();
  made->region = allocate_region(transports_, allocated_bytes(device), access_, device);
  if (is_published(access_)) {
    made->generation =
        device.is_gpu() ? generations_.allocate(kGenerationBytes) : Block{made->region, kSlotBytes};
  }
  return made;
}

void StagingPool::release_idle() {
  std::vector<std::unique_ptr<Memory>> freed;
  const std::lock_guard lock(mutex_);
  for (auto& [device, slots] : slots_) {
    slots.count -= std::ssize(slots.idle);
    std::ranges::move(slots.idle, std::back_inserter(freed));
    slots.idle.clear();
  }
}

std::int64_t StagingPool::reserved_bytes() const {
  const std::lock_guard lock(mutex_);
  std::int64_t bytes = 0;
  for (const auto& [device, slots] : slots_) bytes += slots.count * allocated_bytes(device);
  return bytes;
}

}  // namespace shardwire::datapath
