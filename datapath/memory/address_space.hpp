#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace shardwire::datapath {

struct AddressRange {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
};

/// The whole mappings of this process that hold `ranges`, which are in order and apart. Throws
/// Unsupported if a byte is not mapped, or is of a file that can be truncated: its pages would then
/// go with no call on the mapping.
std::vector<AddressRange> anonymous_mappings_of(std::span<const AddressRange> ranges);

}  // namespace shardwire::datapath
