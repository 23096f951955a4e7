#pragma once

#include <cstdint>
#include <span>

#include "shardwire/report.hpp"
#include "shardwire/strided_copy.hpp"
#include "transport/link_model.hpp"

namespace shardwire::datapath {

/// What one staging slot holds, at either end. A page for its generation makes it 1 MiB.
inline constexpr std::int64_t kSlotBytes = kMiB - (4 * kKiB);

/// The most bytes in a job that needs no staging slot, and starts when a batch has `bytes_left`.
std::int64_t job_capacity(const transport::LinkModel& link, std::int64_t bytes_left);

/// Filling the last eighth would only cut runs into crumbs.
inline bool is_nearly_full(std::int64_t bytes, std::int64_t capacity) {
  return bytes > capacity - (capacity / 8);
}

/// How one copy will be read.
struct Route {
  Method method = Method::Direct;
  std::uint8_t span_depth = 0;  ///< Span: the innermost loops whose gaps are read across.
  bool staged = false;          ///< The bytes land in the reader's staging first.

  bool operator==(const Route&) const = default;
};

/// The cheapest route for a simplified copy, or the best one that uses the method `wanted`.
Route choose_route(const StridedCopy& copy, const transport::LinkModel& link, Method wanted);

/// What reading `copies` from one peer would report, all but the transport's name.
Traffic estimate_traffic(std::span<const StridedCopy> copies, const transport::LinkModel& link,
                         Method wanted);

}  // namespace shardwire::datapath
