#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "net/rpc/message.hpp"
#include "transport/region_table.hpp"

namespace shardwire::transport {

/// Lists the source sides of some copies. Those that differ only in their place share a pattern.
class CopyListWriter {
 public:
  /// The copy's source offset counts from `base`.
  void add(Place base, const StridedCopy& copy);
  [[nodiscard]] wire::CopyListT& list() { return list_; }

 private:
  wire::CopyListT list_;
  PlaceCoder places_;
  std::map<std::vector<std::int64_t>, std::size_t> patterns_;
  std::vector<std::int64_t> numbers_;
};

/// A peer's request, checked against the owner's regions. Its contiguous runs lie back to back at
/// the destination.
struct RequestedCopies {
  struct Pattern {
    StridedCopy copy;  ///< From offset 0 to offset 0.
    std::int64_t bytes = 0;
  };
  struct Item {
    std::uint32_t region = 0;
    std::uint32_t pattern = 0;
    std::int64_t offset = 0;
  };

  std::vector<std::shared_ptr<PublishedRegion>> regions;
  std::vector<Pattern> patterns;
  std::vector<Item> items;  ///< None is empty.
  std::int64_t bytes = 0;
  bool on_gpu = false;  ///< Some of the regions are.
};

/// Refuses a request that is malformed, reaches outside a region, or asks for over `max_bytes`.
RequestedCopies check_request(const wire::CopyListT& list, const RegionTable& table,
                              std::int64_t max_bytes);

}  // namespace shardwire::transport
