#include "datapath/transfer/read_list.hpp"

#include <utility>

namespace shardwire::datapath {

Pattern::Pattern(StridedCopy simplified)
    : copy(std::move(simplified)),
      unpacked(layout::packed(copy, layout::Side::Source, 0)),
      bytes(layout::total_bytes(copy)),
      source(layout::extent(copy, layout::Side::Source)) {}

ReadList::ReadList(std::vector<ReadItem> loose) {
  std::vector<Destination> each;
  for (ReadItem& item : loose) {
    const auto number = static_cast<std::uint32_t>(items.size());
    items.push_back({{item.source, std::exchange(item.copy.source_offset, 0)}, number, number});
    each.emplace_back(std::move(item.destination), 0);
    patterns.emplace_back(std::move(item.copy));
  }
  destinations = std::make_shared<const std::vector<Destination>>(std::move(each));
}

std::int64_t ReadList::gap_between(const Item& before, const Item& item) const {
  if (before.source.region != item.source.region) return -1;
  return (item.source.offset + pattern(item).source.begin) -
         (before.source.offset + pattern(before).source.end);
}

}  // namespace shardwire::datapath
