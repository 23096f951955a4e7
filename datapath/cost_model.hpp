#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardwire/report.hpp"
#include "shardwire/strided_copy.hpp"
#include "transport/link_model.hpp"

namespace shardwire::datapath {

/// What one staging slot holds, at either end. A page for its generation makes it 1 MiB.
inline constexpr std::int64_t kSlotBytes = kMiB - (4 * kKiB);
/// The same on a GPU. It lasts 0.17 ms at 400 Gb/s, which outweighs its launches and round trip.
inline constexpr std::int64_t kGpuSlotBytes = 8 * kMiB;

/// The most bytes in a job that needs no staging slot, and starts when a batch has `bytes_left`.
std::int64_t job_capacity(const transport::LinkModel& link, std::int64_t bytes_left);

/// Filling the last eighth would only cut runs into crumbs.
inline bool is_nearly_full(std::int64_t bytes, std::int64_t capacity) {
  return bytes > capacity - (capacity / 8);
}

/// Whether a copy of `bytes`, which starts `gap` after another ends, is read in one range with it.
inline bool joins_range(std::int64_t gap, std::int64_t bytes) {
  return gap >= 0 && gap <= bytes / transport::kSharedLinkSpareCost;
}

/// How one copy will be read.
struct Route {
  Method method = Method::Direct;
  std::uint8_t span_depth = 0;  ///< Span: the innermost loops whose gaps are read across.
  bool staged = false;          ///< The bytes land in the reader's staging first.
  bool owner_slot = false;      ///< Pack: into the owner's staging, and not by the link itself.
  bool joined = false;          ///< Span: copies that lie side by side are read as one range.
  bool delta = false;           ///< Pack: only what the destinations do not hold already.

  /// In reports.
  [[nodiscard]] std::string_view name() const { return delta ? "delta" : to_string(method); }
  [[nodiscard]] bool uses_slot() const { return staged || owner_slot; }
  bool operator==(const Route&) const = default;
};

/// Simplified copies that differ only in their offsets.
struct RepeatedCopy {
  StridedCopy copy;
  std::int64_t count = 1;
};

/// Whether small contiguous copies may be packed too, though that takes the owner's CPU.
enum class SmallCopies : std::uint8_t { Packed, OneSided };

/// The cheapest routes for all the copies from one peer, or the best that use the method `wanted`.
/// They share the cost of asking the owner to pack, so many are packed where one would not be.
std::vector<Route> choose_routes(std::span<const RepeatedCopy> copies,
                                 const transport::LinkModel& link, Method wanted,
                                 SmallCopies small = SmallCopies::Packed);

/// What reading `copies` from one peer would report, all but the transport's name, if none lie
/// side by side.
Traffic estimate_traffic(std::span<const RepeatedCopy> copies, const transport::LinkModel& link,
                         Method wanted);

}  // namespace shardwire::datapath
