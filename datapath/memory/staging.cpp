#include "datapath/memory/staging.hpp"

#include <utility>

#include "core/fail.hpp"

namespace shardwire::datapath {

StagingPool::StagingPool(std::shared_ptr<Transports> transports, Access access,
                         std::int64_t cap_bytes)
    : transports_(std::move(transports)), access_(access), max_slots_(cap_bytes / kMiB) {
  if (max_slots_ < 1) invalid("staging_bytes must be at least {}, not {}", kMiB, cap_bytes);
}

StagingPool::Slot StagingPool::try_take() {
  const std::lock_guard lock(mutex_);
  if (free_.empty()) {
    if (std::ssize(slots_) == max_slots_) return nullptr;
    try {
      free_.push_back(slots_.emplace_back(allocate_region(transports_, kMiB, access_)).get());
    } catch (const Error&) {
      // With no more memory to lock, the slots that exist are all there is.
      if (slots_.empty()) throw;
      max_slots_ = std::ssize(slots_);
      return nullptr;
    }
  }
  Region* region = free_.back();
  free_.pop_back();
  return {region, [this](Region* returned) {
            const std::lock_guard return_lock(mutex_);
            free_.push_back(returned);
          }};
}

std::int64_t StagingPool::reserved_bytes() const {
  const std::lock_guard lock(mutex_);
  return std::ssize(slots_) * kMiB;
}

}  // namespace shardwire::datapath
