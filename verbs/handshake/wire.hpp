#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/bytes.hpp"
#include "verbs/devices/address.hpp"
#include "verbs/devices/topology.hpp"
#include "verbs/handshake/chunks.hpp"

// The messages of wire.fbs, which explains their fields.
namespace shardwire::verbs {

struct QueueEnd {
  std::uint32_t number = 0;
  std::uint32_t first_packet = 0;
  std::uint8_t reads_in_flight = 0;
};

struct QueueRequest {
  PortAddress reader_port;
  std::uint32_t owner_port = 0;
  QueueEnd reader;
  std::uint32_t id = 0;
};

struct Offer {
  std::vector<QueueRequest> queues;
  std::uint64_t channel = 0;
  std::vector<std::uint32_t> keep;
};

struct QueueReply {
  std::optional<QueueEnd> owner;
  std::string refusal;
};

struct RegionKeys {
  std::uint64_t owner = 0;
  std::vector<Chunks> devices;
  bool writable = false;
  bool on_gpu = false;
  std::vector<Distance> distances;  ///< One for each of `devices`.
};

struct Answer {
  std::uint64_t owner = 0;
  std::vector<PortAddress> ports;
  std::vector<QueueReply> queues;
  RegionKeys probe;
  std::uint64_t channel = 0;
};

Bytes encode(const Offer& offer);
Bytes encode(const Answer& answer);
Bytes encode(const RegionKeys& region);

// These throw InvalidArgument for anything malformed.
Offer decode_offer(ByteSpan bytes);
Answer decode_answer(ByteSpan bytes);
RegionKeys decode_region(ByteSpan bytes);

}  // namespace shardwire::verbs
