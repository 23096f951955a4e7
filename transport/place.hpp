#pragma once

#include <compare>
#include <cstdint>

#include "core/varint.hpp"

namespace shardwire::transport {

/// A process numbers its regions in sequence, from a random start.
using RegionId = std::uint64_t;

/// A byte of a peer's memory.
struct Place {
  RegionId region = 0;
  std::int64_t offset = 0;

  auto operator<=>(const Place&) const = default;
};

/// Writes or reads a list of places, each as its distance from the one before: 2 to 5 bytes.
class PlaceCoder {
 public:
  void append(Bytes& bytes, const Place& place) {
    append_difference(bytes, last_.region, place.region);
    append_difference(bytes, base_in(place.region), place.offset);
    last_ = place;
  }

  Place take(ByteSpan& bytes) {
    const RegionId region = take_difference(bytes, last_.region);
    return last_ = {region, static_cast<std::int64_t>(take_difference(bytes, base_in(region)))};
  }

 private:
  [[nodiscard]] std::uint64_t base_in(RegionId region) const {
    return region == last_.region ? last_.offset : 0;
  }

  Place last_;
};

}  // namespace shardwire::transport
