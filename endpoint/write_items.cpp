#include "endpoint/write_items.hpp"

#include <utility>

#include "core/fail.hpp"

namespace shardwire::endpoint {

void append_item(messages::AssistedWriteT& request, const WriteItem& item) {
  const StridedCopy& copy = item.copy;
  request.sources.push_back(item.source);
  request.destinations.push_back(item.destination);
  request.numbers.insert(request.numbers.end(), {copy.source_offset, copy.destination_offset,
                                                 copy.run_length, std::ssize(copy.loops)});
  for (const auto& loop : copy.loops) {
    request.numbers.insert(request.numbers.end(),
                           {loop.count, loop.source_stride, loop.destination_stride});
  }
}

std::vector<WriteItem> items_of(const messages::AssistedWriteT& request) {
  if (request.sources.size() != request.destinations.size()) invalid("a write is malformed");
  std::size_t position = 0;
  const auto next = [&] {
    if (position == request.numbers.size()) invalid("a list of copies is cut short");
    return request.numbers[position++];
  };
  std::vector<WriteItem> write_items;
  write_items.reserve(request.sources.size());
  for (std::size_t i = 0; i < request.sources.size(); ++i) {
    StridedCopy copy{next(), next(), next()};
    for (std::int64_t loops = next(); loops > 0; --loops) {
      copy.loops.push_back({next(), next(), next()});
    }
    write_items.push_back({request.sources[i], request.destinations[i], std::move(copy)});
  }
  return write_items;
}

}  // namespace shardwire::endpoint
