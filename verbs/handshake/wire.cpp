#include "verbs/handshake/wire.hpp"

#include <algorithm>
#include <string_view>

#include "core/checked.hpp"
#include "core/fail.hpp"
#include "net/rpc/message.hpp"
#include "verbs/handshake/pairing.hpp"
#include "verbs/wire_generated.h"

namespace shardwire::verbs {
namespace {

using Builder = flatbuffers::FlatBufferBuilder;

constexpr std::size_t kMaxEncodedBytes = 16U << 20U;
constexpr std::size_t kMaxPorts = 1024;
constexpr std::size_t kMaxChunks = 1U << 20U;
constexpr std::size_t kMaxTextBytes = 1024;
constexpr std::uint32_t kMaxSequenceNumber = 0xffffff;

void require(bool holds, std::string_view problem) {
  if (!holds) invalid("a verbs message is malformed: {}", problem);
}

auto write_port(Builder& builder, const PortAddress& port) {
  const auto name = builder.CreateString(port.name);
  const auto gid = builder.CreateVector(port.gid.data(), port.gid.size());
  return schema::CreatePort(builder, name, port.device, port.active,
                            static_cast<std::uint8_t>(port.fabric), gid, port.lid,
                            port.needs_global_route, port.mtu, port.max_message);
}

auto write_end(Builder& builder, const QueueEnd& end) {
  return schema::CreateQueueEnd(builder, end.number, end.first_packet, end.reads_in_flight);
}

auto write_request(Builder& builder, const QueueRequest& request) {
  const auto port = write_port(builder, request.reader_port);
  const auto end = write_end(builder, request.reader);
  return schema::CreateQueueRequest(builder, port, request.owner_port, end, request.id);
}

auto write_reply(Builder& builder, const QueueReply& reply) {
  if (!reply.owner)
    return schema::CreateQueueReply(builder, {}, builder.CreateString(reply.refusal));
  return schema::CreateQueueReply(builder, write_end(builder, *reply.owner), {},
                                  reply.takes_messages);
}

auto write_chunk(Builder& builder, const Chunk& chunk) {
  return schema::CreateChunk(builder, chunk.size, chunk.address, chunk.key);
}

auto write_chunks(Builder& builder, const Chunks& chunks) {
  return schema::CreateDeviceChunks(builder, net::write_tables(builder, chunks, write_chunk));
}

auto write_key_request(Builder& builder, const KeyRequest& request) {
  return schema::CreateKeyRequest(builder, request.region, request.device);
}

auto write_key_reply(Builder& builder, const KeyReply& reply) {
  return schema::CreateKeyReply(builder, write_chunks(builder, reply.chunks), reply.is_gone,
                                reply.is_pending);
}

auto write_region(Builder& builder, const RegionKeys& region) {
  const auto devices = net::write_tables(builder, region.devices, write_chunks);
  const auto distances = builder.CreateVectorScalarCast<std::uint8_t>(region.distances.data(),
                                                                      region.distances.size());
  const auto on_request = builder.CreateVector(region.on_request);
  return schema::CreateRegion(builder, region.owner, devices, region.writable, region.on_gpu,
                              distances, region.id, on_request);
}

template <class Table>
Bytes finish(Builder& builder, flatbuffers::Offset<Table> root) {
  builder.Finish(root);
  return net::finished_bytes(builder);
}

template <class Table, class Read>
auto read_list(const flatbuffers::Vector<flatbuffers::Offset<Table>>* list, std::size_t most,
               Read read) {
  require(flatbuffers::VectorLength(list) <= most, "a list is too long");
  return net::read_tables(list, [&](const Table& table) { return read(&table); });
}

std::string read_text(const flatbuffers::String* text) {
  return net::read_text(text).substr(0, kMaxTextBytes);
}

PortAddress read_port(const schema::Port* port) {
  require(port != nullptr, "a port is missing");
  PortAddress address{.name = read_text(port->name()),
                      .device = port->device(),
                      .active = port->active(),
                      .fabric = static_cast<Fabric>(port->fabric()),
                      .lid = port->lid(),
                      .needs_global_route = port->needs_global_route(),
                      .max_message = port->max_message()};
  require(address.fabric >= Fabric::InfiniBand && address.fabric <= Fabric::RoceV2,
          "an unknown fabric");
  require(port->gid() != nullptr && port->gid()->size() == address.gid.size(), "a bad GID");
  std::copy_n(port->gid()->data(), address.gid.size(), address.gid.begin());
  if (address.active) {
    require(port->mtu() >= IBV_MTU_256 && address.max_message > 0, "a port carries nothing");
    address.mtu = static_cast<ibv_mtu>(std::min<int>(port->mtu(), IBV_MTU_4096));
  }
  return address;
}

QueueEnd read_end(const schema::QueueEnd* end) {
  require(end != nullptr && end->number() <= kMaxSequenceNumber &&
              end->first_packet() <= kMaxSequenceNumber && end->reads_in_flight() > 0,
          "a bad queue pair");
  return {.number = end->number(),
          .first_packet = end->first_packet(),
          .reads_in_flight = end->reads_in_flight()};
}

QueueRequest read_request(const schema::QueueRequest* request) {
  return {.reader_port = read_port(request->reader_port()),
          .owner_port = request->owner_port(),
          .reader = read_end(request->reader()),
          .id = request->id()};
}

QueueReply read_reply(const schema::QueueReply* reply) {
  if (reply->owner() == nullptr) return {.refusal = read_text(reply->refusal())};
  return {.owner = read_end(reply->owner()), .takes_messages = reply->takes_messages()};
}

Chunks read_chunks(const schema::DeviceChunks* device) {
  std::int64_t end = 0;
  return read_list(device->chunks(), kMaxChunks, [&](const schema::Chunk* chunk) {
    require(chunk->size() > 0 && chunk->address() + chunk->size() > chunk->address(),
            "a chunk is empty or wraps around");
    const std::int64_t offset = end;
    end = checked_add(end, chunk->size());
    return Chunk{
        .offset = offset, .size = chunk->size(), .address = chunk->address(), .key = chunk->key()};
  });
}

KeyRequest read_key_request(const schema::KeyRequest* request) {
  return {.region = request->region(), .device = request->device()};
}

KeyReply read_key_reply(const schema::KeyReply* reply) {
  require(reply->keys() != nullptr, "keys are missing");
  return {.chunks = read_chunks(reply->keys()),
          .is_gone = reply->is_gone(),
          .is_pending = reply->is_pending()};
}

RegionKeys read_region(const schema::Region* region) {
  require(region != nullptr, "a region is missing");
  RegionKeys keys{.owner = region->owner(),
                  .devices = read_list(region->devices(), kMaxPorts, read_chunks),
                  .writable = region->writable(),
                  .on_gpu = region->on_gpu(),
                  .id = region->id(),
                  .on_request = net::read_numbers(region->on_request())};
  require(keys.on_request.size() <= keys.devices.size(), "a list is too long");
  for (const std::uint8_t distance : net::read_numbers(region->distances())) {
    require(Distance{distance} <= Distance::Far, "an unknown distance");
    keys.distances.push_back(Distance{distance});
  }
  require(keys.distances.size() == keys.devices.size(), "each device needs one distance");
  return keys;
}

template <class Table, class Read>
auto decode(ByteSpan bytes, Read read) {
  require(bytes.size() <= kMaxEncodedBytes, "it is too long");
  // The message may lie at any offset inside another, and its fields must be aligned.
  const Bytes aligned(bytes.begin(), bytes.end());
  const Table* table = nullptr;
  try {
    table = &net::verified<Table>(aligned);
  } catch (const Error&) {
    require(false, "it does not match its schema");
  }
  return read(table);
}

}  // namespace

Bytes encode(const Offer& offer) {
  Builder builder;
  const auto queues = net::write_tables(builder, offer.queues, write_request);
  const auto keep = builder.CreateVector(offer.keep);
  const auto keys = net::write_tables(builder, offer.keys, write_key_request);
  return finish(builder, schema::CreateOffer(builder, queues, offer.channel, keep, keys));
}

Bytes encode(const Answer& answer) {
  Builder builder;
  const auto ports = net::write_tables(builder, answer.ports, write_port);
  const auto queues = net::write_tables(builder, answer.queues, write_reply);
  const auto probe = write_region(builder, answer.probe);
  const auto keys = net::write_tables(builder, answer.keys, write_key_reply);
  return finish(builder, schema::CreateAnswer(builder, answer.owner, ports, queues, probe,
                                              answer.channel, keys));
}

Bytes encode(const RegionKeys& region) {
  Builder builder;
  return finish(builder, write_region(builder, region));
}

Offer decode_offer(ByteSpan bytes) {
  return decode<schema::Offer>(bytes, [](const schema::Offer* offer) {
    require(flatbuffers::VectorLength(offer->keep()) <= kMaxPairs, "a list is too long");
    return Offer{.queues = read_list(offer->queues(), kMaxPairs, read_request),
                 .channel = offer->channel(),
                 .keep = net::read_numbers(offer->keep()),
                 .keys = read_list(offer->keys(), kMaxKeyRequests, read_key_request)};
  });
}

Answer decode_answer(ByteSpan bytes) {
  return decode<schema::Answer>(bytes, [](const schema::Answer* answer) {
    return Answer{.owner = answer->owner(),
                  .ports = read_list(answer->ports(), kMaxPorts, read_port),
                  .queues = read_list(answer->queues(), kMaxPairs, read_reply),
                  .probe = read_region(answer->probe()),
                  .channel = answer->channel(),
                  .keys = read_list(answer->keys(), kMaxKeyRequests, read_key_reply)};
  });
}

RegionKeys decode_region(ByteSpan bytes) {
  return decode<schema::Region>(bytes, read_region);
}

}  // namespace shardwire::verbs
