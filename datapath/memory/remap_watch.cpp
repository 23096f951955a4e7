#include "datapath/memory/remap_watch.hpp"

#include <algorithm>
#include <bit>

#include "core/fail.hpp"
#include "core/log.hpp"

namespace shardwire::datapath {

void RemapWatch::add(const std::byte* data, std::int64_t size) {
  const auto begin = std::bit_cast<std::uintptr_t>(data);
  if (ranges_.empty() || ranges_.back().end < begin) ranges_.push_back({begin, begin});
  ranges_.back().end = std::max(ranges_.back().end, begin + size);
}

void RemapWatch::before_pinning() {
  std::call_once(started_, [this] { start(); });
}

void RemapWatch::start() {
  try {
    listener_.emplace([this](AddressRange lost) { hear(lost); });
    // Registering part of a mapping would split it. That makes mremap fail, and thousands of
    // tensors would use up vm.max_map_count.
    for (const AddressRange mapping : anonymous_mappings_of(ranges_)) listener_->include(mapping);
  } catch (const Error& error) {
    listener_.reset();
    static OnceLog once;
    once.log("unwatched", LogLevel::Info,
             fmt::format("some memory cannot be watched for remapping ({}), so each publish and "
                         "pull registers it anew",
                         error.what()));
  }
}

void RemapWatch::hear(AddressRange lost) {
  const auto range = std::ranges::upper_bound(ranges_, lost.begin, {}, &AddressRange::end);
  if (range == ranges_.end() || range->begin >= lost.end) return;
  remapped_ = true;
  if (on_remap_) on_remap_();
}

bool RemapWatch::saw_remap() const {
  if (!pinned_ || !listener_) return false;
  listener_->catch_up();
  return remapped_;
}

}  // namespace shardwire::datapath
