#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "shardwire/device.hpp"

namespace shardwire::gpu {

/// An `Item` for `device` that no other thread has, default-made if none is spare. Items are never
/// freed: freeing anything on a GPU waits for all of its work, the application's too.
template <class Item>
std::shared_ptr<Item> borrow(Device device) {
  struct Spares {
    std::mutex mutex;
    std::map<Device, std::vector<Item*>> items;
  };
  static auto* const spares = new Spares;

  const std::lock_guard lock(spares->mutex);
  std::vector<Item*>& items = spares->items[device];
  if (items.empty()) items.push_back(new Item());
  Item* item = items.back();
  items.pop_back();
  return {item, [&items](Item* returned) {
            const std::lock_guard return_lock(spares->mutex);
            items.push_back(returned);
          }};
}

}  // namespace shardwire::gpu
