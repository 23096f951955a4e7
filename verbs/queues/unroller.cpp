#include "verbs/queues/unroller.hpp"

#include <algorithm>
#include <utility>

#include "verbs/queues/memory.hpp"

namespace shardwire::verbs {

Unroller::Unroller(const transport::Job& job, const RequestRules& rules)
    : segments_(job.segments),
      write_(job.write),
      message_(job.message),
      message_follows_reads_(!job.write && !job.segments.empty()),
      rules_(rules) {
  begin_segment();
}

void Unroller::begin_segment() {
  if (segments_.empty()) return;
  const transport::Segment& segment = segments_.front();
  cursor_ = layout::RunCursor(segment.copy);
  remote_ = static_cast<const PeerMemory*>(segment.source)->keys().devices[rules_.remote_device];
  local_ = static_cast<const PinnedMemory*>(segment.destination)->local_keys(rules_.local_device);
}

std::int64_t Unroller::next(ibv_send_wr& request, std::span<ibv_sge> entries) {
  request.send_flags = 0;
  if (unconfirmed_) return confirm(request, entries.front());
  if (segments_.empty()) return send(request, entries);
  const Chunk source = rest_of_chunk(remote_, cursor_->source_offset());
  const std::int64_t limit = source.offset + std::min(source.size, rules_.max_message);
  std::int64_t reached = source.offset;
  std::size_t count = 0;
  Chunk target;
  std::uint64_t entry_end = 0;
  while (cursor_->source_offset() == reached && reached < limit) {
    const std::int64_t offset = cursor_->destination_offset();
    if (offset < target.offset || offset >= target.end()) target = rest_of_chunk(local_, offset);
    const std::uint64_t address = target.address + (offset - target.offset);
    const std::int64_t length =
        std::min({cursor_->length(), target.end() - offset, limit - reached});
    if (count > 0 && address == entry_end && entries[count - 1].lkey == target.key) {
      entries[count - 1].length += length;
    } else if (count < entries.size()) {
      entries[count++] = {address, static_cast<std::uint32_t>(length), target.key};
    } else {
      break;
    }
    entry_end = address + length;
    reached += length;
    cursor_->advance(length);
    if (!cursor_->done()) continue;
    const bool leaves_region = segments_.size() == 1 || segments_[1].source != segments_[0].source;
    if (write_ && leaves_region) unconfirmed_ = rest_of_chunk(remote_, reached - 1);
    segments_ = segments_.subspan(1);
    begin_segment();
    if (leaves_region) break;
    target = {};
  }
  request.opcode = write_ ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ;
  request.sg_list = entries.data();
  request.num_sge = static_cast<int>(count);
  request.wr.rdma = {.remote_addr = source.address, .rkey = source.key};
  return reached - source.offset;
}

// A NIC acknowledges a WRITE while the bytes may still be crossing its bus. It answers a READ of
// the same memory only once they have arrived.
std::int64_t Unroller::confirm(ibv_send_wr& request, ibv_sge& entry) {
  entry = rules_.sink;
  request.opcode = IBV_WR_RDMA_READ;
  request.sg_list = &entry;
  request.num_sge = 1;
  request.wr.rdma = {.remote_addr = unconfirmed_->address, .rkey = unconfirmed_->key};
  unconfirmed_.reset();
  return entry.length;
}

std::int64_t Unroller::send(ibv_send_wr& request, std::span<ibv_sge> entries) {
  const auto [memory, offset, length] = std::exchange(message_, std::nullopt).value();
  const Chunks& keys = static_cast<const PinnedMemory*>(memory)->local_keys(rules_.local_device);
  request.opcode = IBV_WR_SEND;
  // A SEND never overtakes a WRITE, but it may a READ whose bytes have yet to leave the owner.
  if (message_follows_reads_) request.send_flags = IBV_SEND_FENCE;
  request.sg_list = entries.data();
  request.num_sge = 0;
  for (std::int64_t done = 0; done < length;) {
    const Chunk chunk = rest_of_chunk(keys, offset + done);
    const std::int64_t bytes = std::min(chunk.size, length - done);
    entries[request.num_sge++] = {chunk.address, static_cast<std::uint32_t>(bytes), chunk.key};
    done += bytes;
  }
  return length;
}

}  // namespace shardwire::verbs
