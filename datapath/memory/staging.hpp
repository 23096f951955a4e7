#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "datapath/cost_model.hpp"
#include "datapath/memory/region.hpp"

namespace shardwire::datapath {

/// Slots of `kSlotBytes` and a generation word, made on demand up to a cap and then reused.
class StagingPool : Immovable {
 public:
  /// Goes back to the pool when the last copy is dropped. The pool outlives it.
  using Slot = std::shared_ptr<Region>;

  StagingPool(std::shared_ptr<Transports> transports, Access access, std::int64_t cap_bytes);

  /// None if all slots are in use.
  Slot try_take();
  [[nodiscard]] std::int64_t reserved_bytes() const;

 private:
  std::shared_ptr<Transports> transports_;
  Access access_;
  std::int64_t max_slots_;
  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<Region>> slots_;
  std::vector<Region*> free_;
};

}  // namespace shardwire::datapath
