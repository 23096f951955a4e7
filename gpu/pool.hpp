#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "shardwire/device.hpp"

namespace shardwire::gpu {

/// Keeps items for reuse, since freeing anything on a GPU waits for all of its work, the
/// application's too.
template <class Item>
class Pool {
 public:
  /// Never destroyed: objects with static lifetime may use a GPU during exit.
  static Pool& get() {
    static auto* const pool = new Pool;
    return *pool;
  }

  std::shared_ptr<Item> borrow(Device device) {
    const std::lock_guard lock(mutex_);
    auto spare = spares_.extract(device);
    return {spare ? spare.mapped().release() : new Item(), [this, device](Item* returned) {
              const std::lock_guard return_lock(mutex_);
              spares_.emplace_hint(spares_.lower_bound(device), device, returned);
            }};
  }

  /// Frees those that nobody has.
  void clear() {
    decltype(spares_) freed;
    const std::lock_guard lock(mutex_);
    freed.swap(spares_);
  }

 private:
  std::mutex mutex_;
  std::multimap<Device, std::unique_ptr<Item>> spares_;
};

/// An `Item` for `device` that no other thread has, default-made if none is spare.
template <class Item>
std::shared_ptr<Item> borrow(Device device) {
  return Pool<Item>::get().borrow(device);
}

}  // namespace shardwire::gpu
