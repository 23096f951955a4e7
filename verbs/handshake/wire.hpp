#pragma once

#include <compare>
#include <cstddef>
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

struct KeyRequest {
  std::uint64_t region = 0;
  std::uint32_t device = 0;

  auto operator<=>(const KeyRequest&) const = default;
};
/// In one offer. Each may keep a thread of the owner busy for a while.
inline constexpr std::size_t kMaxKeyRequests = 16;

struct KeyReply {
  Chunks chunks;
  bool is_gone = false;
  bool is_pending = false;
};

struct Offer {
  std::vector<QueueRequest> queues;
  std::uint64_t channel = 0;
  std::vector<std::uint32_t> keep;
  std::vector<KeyRequest> keys;
};

struct QueueReply {
  std::optional<QueueEnd> owner;
  std::string refusal;
  bool takes_messages = false;
};

struct RegionKeys {
  std::uint64_t owner = 0;
  std::vector<Chunks> devices;
  bool writable = false;
  bool on_gpu = false;
  std::vector<Distance> distances;  ///< One for each of `devices`.
  std::uint64_t id = 0;
  std::vector<std::uint32_t> on_request;
};

struct Answer {
  std::uint64_t owner = 0;
  std::vector<PortAddress> ports;
  std::vector<QueueReply> queues;
  RegionKeys probe;
  std::uint64_t channel = 0;
  std::vector<KeyReply> keys;
};

Bytes encode(const Offer& offer);
Bytes encode(const Answer& answer);
Bytes encode(const RegionKeys& region);

// These throw InvalidArgument for anything malformed.
Offer decode_offer(ByteSpan bytes);
Answer decode_answer(ByteSpan bytes);
RegionKeys decode_region(ByteSpan bytes);

}  // namespace shardwire::verbs
