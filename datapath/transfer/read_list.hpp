#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "datapath/memory/region.hpp"
#include "layout/copies.hpp"

namespace shardwire::datapath {

/// Where the offsets of some copies count from.
struct Destination {
  Destination() = default;
  Destination(std::shared_ptr<Region> in, std::int64_t at)
      : region(std::move(in)), offset(at), data(region ? region->data() + at : nullptr) {}

  /// With none, the bytes are only summed into a digest (see `layout::digest_on_host`).
  std::shared_ptr<Region> region;
  std::int64_t offset = 0;
  std::byte* data = nullptr;  ///< The same place, which spares small copies a look at the region.
  bool is_reused = false;     ///< Other bytes take turns here, so no delta can start from it.
};

/// A copy, and what is needed of it for each of the many items that repeat it.
struct Pattern {
  /// `simplified` is not empty.
  explicit Pattern(StridedCopy simplified);

  StridedCopy copy;
  StridedCopy unpacked;  ///< The same, from runs that lie back to back at offset 0.
  std::int64_t bytes;
  layout::Extent source;
};

/// One copy that stands alone. Its offsets count from the starts of the regions.
struct ReadItem {
  RegionId source = 0;
  std::shared_ptr<Region> destination;
  StridedCopy copy;  ///< Simplified, and not empty.
};

/// What to read from one peer. A model has thousands of tensors but few shapes, so most copies
/// differ only in where they start, and an item takes 24 bytes.
struct ReadList {
  struct Item {
    Place source;
    std::uint32_t pattern = 0;
    std::uint32_t destination = 0;
  };

  ReadList() = default;
  /// Each gets the pattern and the destination that have its own number.
  explicit ReadList(std::vector<ReadItem> loose);

  [[nodiscard]] const Pattern& pattern(const Item& item) const { return patterns[item.pattern]; }
  [[nodiscard]] const Destination& destination(const Item& item) const {
    return (*destinations)[item.destination];
  }
  /// From the end of `before` to the start of `item`, at the source. Negative in another region.
  [[nodiscard]] std::int64_t gap_between(const Item& before, const Item& item) const;

  std::vector<Pattern> patterns;
  /// The lists of all peers can share these.
  std::shared_ptr<const std::vector<Destination>> destinations;
  std::vector<Item> items;
};

}  // namespace shardwire::datapath
