#include "transport/copy_list.hpp"

#include "core/checked.hpp"
#include "layout/copies.hpp"

namespace shardwire::transport {

void append_copy(wire::CopyListT& list, RegionId region, const StridedCopy& copy) {
  list.regions.push_back(region);
  list.numbers.insert(list.numbers.end(),
                      {copy.source_offset, copy.run_length, std::ssize(copy.loops)});
  for (const auto& loop : copy.loops) {
    list.numbers.insert(list.numbers.end(), {loop.count, loop.source_stride});
  }
}

RequestedCopies check_request(const wire::CopyListT& list, const RegionTable& table,
                              std::int64_t max_bytes) {
  std::size_t position = 0;
  const auto next = [&] {
    if (position == list.numbers.size()) invalid("a list of copies is cut short");
    return list.numbers[position++];
  };
  RequestedCopies request;
  for (const RegionId id : list.regions) {
    StridedCopy copy{.source_offset = next(), .run_length = next()};
    for (std::int64_t loops = next(); loops > 0; --loops) {
      copy.loops.push_back({.count = next(), .source_stride = next()});
    }
    const bool repeated = !request.regions.empty() && request.regions.back()->id() == id;
    auto region = repeated ? request.regions.back() : table.find(id);
    layout::check_bounds(copy, layout::Side::Source, region->memory().size);
    const std::int64_t offset = request.bytes;
    request.bytes = checked_add(request.bytes, layout::total_bytes(copy));
    if (request.bytes > max_bytes) {
      fail(ErrorCode::LimitExceeded, "one request may ask for at most {} bytes", max_bytes);
    }
    if (request.bytes == offset) continue;
    request.regions.push_back(std::move(region));
    request.copies.push_back(layout::packed(std::move(copy), layout::Side::Destination, offset));
  }
  return request;
}

}  // namespace shardwire::transport
