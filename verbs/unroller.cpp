#include "verbs/unroller.hpp"

#include <algorithm>

#include "verbs/memory.hpp"

namespace shardwire::verbs {

Unroller::Unroller(std::span<const transport::Segment> segments, const ReadRules& rules)
    : segments_(segments), rules_(rules), cursor_(segments.front().copy) {
  find_keys();
}

void Unroller::find_keys() {
  const transport::Segment& segment = segments_.front();
  source_ = static_cast<const PeerMemory*>(segment.source)->keys().devices[rules_.remote_device];
  destination_ =
      static_cast<const PinnedMemory*>(segment.destination)->keys().devices[rules_.local_device];
}

std::int64_t Unroller::next(ibv_send_wr& request, std::span<ibv_sge> entries) {
  const Chunk source = rest_of_chunk(source_, cursor_.source_offset());
  const std::int64_t limit = source.offset + std::min(source.size, rules_.max_message);
  std::int64_t reached = source.offset;
  std::size_t count = 0;
  while (!cursor_.done() && cursor_.source_offset() == reached && reached < limit) {
    const Chunk target = rest_of_chunk(destination_, cursor_.destination_offset());
    const bool continues = count > 0 && entries[count - 1].lkey == target.key &&
                           entries[count - 1].addr + entries[count - 1].length == target.address;
    if (!continues) {
      if (count == entries.size()) break;
      entries[count++] = {.addr = target.address, .length = 0, .lkey = target.key};
    }
    const std::int64_t length = std::min({cursor_.length(), target.size, limit - reached});
    entries[count - 1].length += length;
    reached += length;
    cursor_.advance(length);
  }
  request.opcode = IBV_WR_RDMA_READ;
  request.sg_list = entries.data();
  request.num_sge = static_cast<int>(count);
  request.wr.rdma = {.remote_addr = source.address, .rkey = source.key};
  if (cursor_.done()) next_segment();
  return reached - source.offset;
}

void Unroller::next_segment() {
  segments_ = segments_.subspan(1);
  if (done()) return;
  cursor_ = layout::RunCursor(segments_.front().copy);
  find_keys();
}

}  // namespace shardwire::verbs
