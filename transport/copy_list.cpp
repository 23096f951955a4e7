#include "transport/copy_list.hpp"

#include "core/checked.hpp"
#include "layout/copies.hpp"

namespace shardwire::transport {
namespace {

std::vector<RequestedCopies::Pattern> read_patterns(const std::vector<std::int64_t>& numbers) {
  std::size_t position = 0;
  const auto next = [&] {
    if (position == numbers.size()) invalid("a list of copies is cut short");
    return numbers[position++];
  };
  std::vector<RequestedCopies::Pattern> patterns;
  while (position < numbers.size()) {
    StridedCopy copy{.run_length = next()};
    const std::int64_t loops = next();
    if (loops > std::int64_t{kMaxLoops}) invalid("a copy has over {} loops", kMaxLoops);
    for (std::int64_t loop = 0; loop < loops; ++loop) {
      copy.loops.push_back({.count = next(), .source_stride = next()});
    }
    const std::int64_t bytes = layout::total_bytes(copy);
    patterns.push_back({layout::packed(std::move(copy), layout::Side::Destination, 0), bytes});
  }
  return patterns;
}

}  // namespace

void CopyListWriter::add(Place base, const StridedCopy& copy) {
  numbers_.assign({copy.run_length, std::ssize(copy.loops)});
  for (const auto& loop : copy.loops) {
    numbers_.insert(numbers_.end(), {loop.count, loop.source_stride});
  }
  const auto [pattern, added] = patterns_.try_emplace(numbers_, patterns_.size());
  if (added) list_.patterns.insert(list_.patterns.end(), numbers_.begin(), numbers_.end());
  places_.append(list_.items, {base.region, checked_add(base.offset, copy.source_offset)});
  append_varint(list_.items, pattern->second);
}

RequestedCopies check_request(const wire::CopyListT& list, const RegionTable& table,
                              std::int64_t max_bytes) {
  RequestedCopies request{.patterns = read_patterns(list.patterns)};
  std::vector<layout::Extent> extents;
  extents.reserve(request.patterns.size());
  for (const auto& pattern : request.patterns) {
    extents.push_back(layout::extent(pattern.copy, layout::Side::Source));
  }
  PlaceCoder places;
  for (ByteSpan rest = list.items; !rest.empty();) {
    const Place place = places.take(rest);
    const std::uint64_t pattern = take_varint(rest);
    if (pattern >= extents.size()) invalid("a list of copies has no pattern {}", pattern);
    if (request.regions.empty() || request.regions.back()->id() != place.region) {
      request.on_gpu |=
          request.regions.emplace_back(table.find(place.region))->memory().device.is_gpu();
    }
    if (request.patterns[pattern].bytes == 0) continue;
    layout::check_bounds(extents[pattern], place.offset, layout::Side::Source,
                         request.regions.back()->memory().size);
    request.bytes = checked_add(request.bytes, request.patterns[pattern].bytes);
    if (request.bytes > max_bytes) {
      fail(ErrorCode::LimitExceeded, "one request may ask for at most {} bytes", max_bytes);
    }
    request.items.push_back({static_cast<std::uint32_t>(request.regions.size() - 1),
                             static_cast<std::uint32_t>(pattern), place.offset});
  }
  return request;
}

}  // namespace shardwire::transport
