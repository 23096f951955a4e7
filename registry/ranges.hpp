#pragma once

#include <utility>

#include "registry/directory.hpp"

namespace shardwire::registry {

inline bool contains(const Range& range, const std::string& key) {
  return range.prefix ? key.starts_with(range.key) : key == range.key;
}

/// The first and the past-the-end entry of a sorted map that lie in `range`.
template <class Map>
auto entries_in(Map& map, const Range& range) {
  const auto first = map.lower_bound(range.key);
  auto last = first;
  while (last != map.end() && contains(range, last->first)) ++last;
  return std::pair(first, last);
}

}  // namespace shardwire::registry
