#include "endpoint/write_items.hpp"

#include <utility>

#include "core/fail.hpp"

namespace shardwire::endpoint {

void append_parcel(messages::DeliverT& request, const Parcel& parcel) {
  const StridedCopy& copy = parcel.copy;
  request.sources.push_back(parcel.source);
  request.destinations.push_back(parcel.destination);
  request.numbers.insert(request.numbers.end(), {copy.source_offset, copy.destination_offset,
                                                 copy.run_length, std::ssize(copy.loops)});
  for (const auto& loop : copy.loops) {
    request.numbers.insert(request.numbers.end(),
                           {loop.count, loop.source_stride, loop.destination_stride});
  }
}

std::vector<Parcel> parcels_of(const messages::DeliverT& request) {
  if (request.sources.size() != request.destinations.size()) invalid("a write is malformed");
  std::size_t position = 0;
  const auto next = [&] {
    if (position == request.numbers.size()) invalid("a list of copies is cut short");
    return request.numbers[position++];
  };
  std::vector<Parcel> parcels;
  parcels.reserve(request.sources.size());
  for (std::size_t i = 0; i < request.sources.size(); ++i) {
    StridedCopy copy{next(), next(), next()};
    for (std::int64_t loops = next(); loops > 0; --loops) {
      copy.loops.push_back({next(), next(), next()});
    }
    parcels.push_back({request.sources[i], request.destinations[i], std::move(copy)});
  }
  return parcels;
}

}  // namespace shardwire::endpoint
