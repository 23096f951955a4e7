#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "datapath/cost_model.hpp"
#include "datapath/memory/arena.hpp"

namespace shardwire::datapath {

/// Slots of `kSlotBytes` on the host and `kGpuSlotBytes` on a GPU, made on demand and then reused.
/// The cap holds for the host, and for each GPU.
class StagingPool : Immovable {
 public:
  struct Memory {
    std::shared_ptr<Region> region;
    Block generation;  ///< The word of a published slot. It is always on the host.
  };
  /// Goes back to the pool when the last copy is dropped. The pool outlives it.
  using Slot = std::shared_ptr<const Memory>;

  StagingPool(std::shared_ptr<Transports> transports, Access access, std::int64_t cap_bytes);

  /// None if all slots are in use, and no more can be made.
  Slot try_take(Device device);

  // The steps of that, for a thread that must not wait for a GPU's driver:
  Slot take_idle(Device device);
  [[nodiscard]] bool may_grow(Device device);
  /// Adds an idle slot if it can. Throws if it cannot, and there is none to wait for.
  void grow(Device device);

  /// Frees the slots that are not in use. That may wait for their importers.
  void release_idle();
  [[nodiscard]] std::int64_t reserved_bytes() const;

 private:
  struct Slots {
    std::int64_t count = 0;  ///< With those being made.
    std::int64_t most = 0;
    std::vector<std::unique_ptr<Memory>> idle;
  };

  Slots& slots_on(Device device);
  std::unique_ptr<Memory> make(Device device);

  std::shared_ptr<Transports> transports_;
  Access access_;
  std::int64_t cap_bytes_;
  Arena generations_;
  mutable std::mutex mutex_;
  std::map<Device, Slots> slots_;
};

}  // namespace shardwire::datapath
