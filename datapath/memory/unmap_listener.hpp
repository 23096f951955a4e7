#pragma once

#include <functional>
#include <list>

#include "core/concurrency/process_bound.hpp"
#include "core/immovable.hpp"
#include "datapath/memory/address_space.hpp"

namespace shardwire::datapath {

/// Hears through userfaultfd of pages that this process unmaps, moves or discards. A mapping can
/// have only one userfaultfd, so all listeners share one, and its thread, until the last has gone.
class UnmapListener : Immovable {
 public:
  /// The thread that unmaps waits for it, perhaps inside malloc, so it neither allocates nor locks.
  using Callback = std::function<void(AddressRange)>;

  /// Throws if the kernel lacks userfaultfd, or denies it.
  explicit UnmapListener(Callback callback);
  ~UnmapListener();

  /// Every listener hears of this mapping from now on. Throws if the kernel cannot report on it.
  void include(AddressRange mapping) const;
  /// Returns once the callback has run for every unmapping that has returned.
  void catch_up() const;

 private:
  class Monitor;

  HomeProcess home_;
  std::list<Callback> node_;  ///< Holds the callback until it moves to the monitor's list.
  std::list<Callback>::iterator entry_;
  Monitor* monitor_;
};

}  // namespace shardwire::datapath
