#include "endpoint/write_items.hpp"
#include "layout/copies.hpp"
#include "layout/host_copy.hpp"
#include "layout/run_cursor.hpp"
#include "libfabric/wire_generated.h"
#include "tests/fuzz/message_cases.hpp"
#include "transport/copy_list.hpp"
#include "ucx/packed.hpp"
#include "verbs/handshake/pairing.hpp"
#include "verbs/handshake/wire.hpp"

namespace shardwire::fuzz {
namespace {

using layout::Side;
using Memory = std::vector<std::byte>;

constexpr std::int64_t kRegionBytes = 2048;

Memory patterned_memory() {
  Memory memory(kRegionBytes);
  for (std::size_t i = 0; i < memory.size(); ++i) memory[i] = static_cast<std::byte>(i % 251);
  return memory;
}

/// Regions 1 and 2 are published. AddressSanitizer sees any byte that is read outside them.
void try_copy_list(std::string_view input) {
  static Memory memory = patterned_memory();
  const auto list = unpacked<wire::CopyListT>(input);
  if (!list) return;
  transport::RegionTable table;
  for (const transport::RegionId id : {1, 2}) {
    table.publish(std::make_shared<transport::PublishedRegion>(
        id, transport::Memory{memory.data(), kRegionBytes},
        transport::PublishedRegion::Descriptions{}));
  }
  const auto request = accepted([&] { return check_request(*list, table, 2 * kRegionBytes); });
  if (!request) return;
  Memory gathered(request->bytes);
  Memory streamed;
  for (const auto& item : request->items) {
    const StridedCopy& copy = request->patterns[item.pattern].copy;
    layout::copy_on_host(copy, memory.data() + item.offset, gathered.data() + streamed.size());
    for (layout::RunCursor run(copy); !run.done(); run.advance(run.length())) {
      const std::byte* first = memory.data() + item.offset + run.source_offset();
      streamed.insert(streamed.end(), first, first + run.length());
    }
  }
  require(gathered == streamed, "packing and streaming give the same bytes");
}

/// With the checks that the inbox and the transfer make between them.
void try_assisted_write(std::string_view input) {
  static const Memory source = patterned_memory();
  const auto request = unpacked<endpoint::messages::AssistedWriteT>(input);
  if (!request) return;
  const auto write_items = accepted([&] { return endpoint::items_of(*request); });
  if (!write_items) return;
  for (const endpoint::WriteItem& item : *write_items) {
    const auto copy = accepted([&] {
      layout::check_bounds(item.copy, Side::Destination, kRegionBytes);
      if (layout::total_bytes(item.copy) > kRegionBytes) invalid("a write exceeds its region");
      StridedCopy simple = layout::simplify(item.copy);
      layout::check_bounds(simple, Side::Source, kRegionBytes);
      return simple;
    });
    if (!copy || copy->run_length == 0) continue;
    require(layout::total_bytes(*copy) == layout::total_bytes(item.copy) &&
                extent(*copy, Side::Source) == extent(item.copy, Side::Source) &&
                extent(*copy, Side::Destination) == extent(item.copy, Side::Destination),
            "a simplified copy touches the same bytes");
    layout::copy_on_host(*copy, source.data(), Memory(kRegionBytes).data());
  }
}

void check_keys(const verbs::RegionKeys& region) {
  for (const verbs::Chunks& chunks : region.devices) {
    for (const verbs::Chunk& chunk : chunks) {
      const verbs::Chunk last = verbs::rest_of_chunk(chunks, chunk.end() - 1);
      require(last.size == 1 && last.key == chunk.key && last.address >= chunk.address,
              "each byte of a region has one key and an address");
    }
  }
  for (std::size_t device = 0; device < region.devices.size(); ++device) {
    require(region.distances.at(device) <= verbs::Distance::Far, "a distance is known");
  }
}

void check_port(const verbs::PortAddress& port) {
  require(!verbs::format_address(port).empty(), "a port can be named");
  require(port.mtu >= IBV_MTU_256 && port.mtu <= IBV_MTU_4096, "an MTU is one of InfiniBand's");
}

constexpr auto kEncodeForVerbs = [](const auto& message) { return verbs::encode(message); };

void try_offer(std::string_view input) {
  const auto offer = round_tripped(input, verbs::decode_offer, kEncodeForVerbs);
  if (!offer) return;
  for (const verbs::QueueRequest& queue : offer->queues) check_port(queue.reader_port);
}

void try_answer(std::string_view input) {
  const auto answer = round_tripped(input, verbs::decode_answer, kEncodeForVerbs);
  if (!answer) return;
  check_keys(answer->probe);
  std::ranges::for_each(answer->ports, check_port);
  const auto pairs = verbs::disjoint_pairs(verbs::rank_pairs(answer->ports, answer->ports));
  require(pairs.size() <= answer->ports.size(), "no port is paired twice");
}

void try_verbs_region(std::string_view input) {
  if (const auto keys = round_tripped(input, verbs::decode_region, kEncodeForVerbs)) {
    check_keys(*keys);
  }
}

void try_ucx_region(std::string_view input) {
  const auto region = unpacked<ucx::wire::RegionT>(input);
  if (region) accepted([&] { return ucx::unseal(region->key.get()); });
}

}  // namespace

Cases transport_cases() {
  namespace messages = endpoint::messages;
  return {{"wire.CopyList", try_copy_list},
          {"wire.ChannelOpened", try_unpacking<wire::ChannelOpenedT>},
          {"wire.ChunkList", try_unpacking<wire::ChunkListT>},
          {"wire.Descriptions", try_unpacking<wire::DescriptionsT>},
          {"wire.LocalAnswer", try_unpacking<wire::LocalAnswerT>},
          {"wire.LocalRegion", try_unpacking<wire::LocalRegionT>},
          {"wire.OpenChannel", try_unpacking<wire::OpenChannelT>},
          {"wire.RegionList", try_unpacking<wire::RegionListT>},
          {"wire.Slot", try_unpacking<wire::SlotT>},
          {"endpoint.messages.AssistedWrite", try_assisted_write},
          {"endpoint.messages.CancelWrite", try_unpacking<messages::CancelWriteT>},
          {"endpoint.messages.WriteResult", try_unpacking<messages::WriteResultT>},
          {"verbs.schema.Answer", try_answer},
          {"verbs.schema.Offer", try_offer},
          {"verbs.schema.Region", try_verbs_region},
          {"ucx.wire.Packed", try_unpacking<ucx::wire::PackedT>},
          {"ucx.wire.Region", try_ucx_region},
          {"libfabric.wire.Answer", try_unpacking<libfabric::wire::AnswerT>},
          {"libfabric.wire.Offer", try_unpacking<libfabric::wire::OfferT>},
          {"libfabric.wire.Region", try_unpacking<libfabric::wire::RegionT>}};
}

}  // namespace shardwire::fuzz
