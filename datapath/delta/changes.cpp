#include "datapath/delta/changes.hpp"

#include <algorithm>
#include <utility>

#include "core/checked.hpp"
#include "core/random.hpp"

namespace shardwire::datapath {

ChangeMap::ChangeMap(std::vector<Extent> extents) : extents_(std::move(extents)) {
  for (Extent& extent : extents_) {
    extent.first_word = words_;
    words_ += divide_up(extent.size, extent.unit * layout::kMarksPerWord);
  }
  std::ranges::sort(extents_, {}, &Extent::data);
}

const ChangeMap::Extent* ChangeMap::find(const std::byte* data, std::int64_t size) const {
  const auto next = std::ranges::upper_bound(extents_, data, {}, &Extent::data);
  if (next == extents_.begin()) return nullptr;
  const Extent& extent = *std::prev(next);
  return data - extent.data <= extent.size - size ? &extent : nullptr;
}

Changes::Changes(std::shared_ptr<const ChangeMap> map) : id_(random_id()), map_(std::move(map)) {}

Changes::Changes(std::shared_ptr<const ChangeMap> map, std::uint64_t base, const Changes& earlier)
    : Changes(std::move(map)) {
  bases_.push_back(base);
  bitmaps_.push_back(Mapping::anonymous((map_->words() + 1) * layout::kMarksPerWord / 8));
  for (std::size_t i = 0; i < earlier.bases_.size() && bases_.size() < kMostBases; ++i) {
    bases_.push_back(earlier.bases_[i]);
    bitmaps_.push_back(earlier.bitmaps_[i]);
  }
}

std::uint64_t* Changes::bitmap(std::size_t base) const {
  return reinterpret_cast<std::uint64_t*>(bitmaps_.at(base)->data());
}

layout::Marks Changes::marks_of(const ChangeMap::Extent& extent) const {
  return {bitmap(0) + extent.first_word, extent.unit};
}

void ChangeTable::offer(const std::shared_ptr<const Changes>& changes) {
  const std::lock_guard lock(mutex_);
  std::erase_if(offered_, [](const auto& entry) { return entry.second.expired(); });
  offered_[changes->id()] = changes;
}

std::shared_ptr<const Changes> ChangeTable::find(std::uint64_t id) const {
  const std::lock_guard lock(mutex_);
  const auto entry = offered_.find(id);
  return entry != offered_.end() ? entry->second.lock() : nullptr;
}

}  // namespace shardwire::datapath
