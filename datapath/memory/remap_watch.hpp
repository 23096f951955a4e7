#pragma once

#include <atomic>
#include <cstddef>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "datapath/memory/unmap_listener.hpp"

namespace shardwire::datapath {

/// A NIC goes on using the pages that it pinned, even after others have taken their addresses. This
/// tells whether that has happened to any of some host memory. It is idle until a page is pinned.
class RemapWatch : Immovable {
 public:
  /// `on_remap` is bound by the rules of an `UnmapListener::Callback`.
  explicit RemapWatch(std::function<void()> on_remap = {}) : on_remap_(std::move(on_remap)) {}

  /// In order of address, and before any of the memory is pinned.
  void add(const std::byte* data, std::int64_t size);

  void before_pinning();
  void after_pinning() { pinned_ = true; }

  /// Whether pinned memory is known to have other pages now.
  [[nodiscard]] bool saw_remap() const;
  /// Whether it may have: that is always so for memory that the kernel does not report on.
  [[nodiscard]] bool is_stale() const { return pinned_ && (!listener_ || saw_remap()); }

 private:
  void start();
  void hear(AddressRange lost);

  std::function<void()> on_remap_;
  std::vector<AddressRange> ranges_;  ///< In order and apart.
  std::once_flag started_;
  std::atomic<bool> pinned_ = false;
  std::atomic<bool> remapped_ = false;
  std::optional<UnmapListener> listener_;
};

}  // namespace shardwire::datapath
