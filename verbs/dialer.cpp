#include "verbs/dialer.hpp"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/fail.hpp"
#include "verbs/probe.hpp"

namespace shardwire::verbs {
namespace {

void drop_failed(Dialed& dialed) {
  std::erase_if(dialed.lanes,
                [&](const Dialed::Entry& entry) { return dialed.failures.contains(entry.pair); });
}

}  // namespace

Path Ports::path(const PortPair& pair) const {
  return {.port = &port(pair), .local = local[pair.local], .remote = owner[pair.remote]};
}

bool Ports::compatible(const PortPair& pair) const {
  return verbs::compatible(local[pair.local], owner[pair.remote]);
}

std::vector<PortPair> Ports::possible_pairs() const {
  const auto as_if_active = [](std::vector<PortAddress> ports) {
    for (PortAddress& port : ports) port.active = true;
    return ports;
  };
  return rank_pairs(as_if_active(local), as_if_active(owner));
}

Dialer::Dialer(const Hardware& hardware, Poller& poller, std::string peer)
    : hardware_(&hardware), poller_(&poller), peer_(std::move(peer)) {}

void Dialer::refresh(const transport::Handshake& handshake) {
  ports_.local = hardware_->addresses();
  Dialed none;
  exchange(none, handshake);
}

Dialed Dialer::open(const std::vector<PortPair>& pairs, RouteChecks& routes,
                    const transport::Handshake& handshake, Seconds probe_timeout,
                    const Deadline& deadline) {
  Dialed dialed = create_lanes(pairs, routes);
  if (dialed.lanes.empty()) return dialed;
  const std::uint32_t first_id = last_id_ + 1;
  exchange(dialed, handshake);
  probe_lanes(dialed, probe_timeout, deadline);
  keep_only(dialed, first_id);
  return dialed;
}

void Dialer::keep_only(const Dialed& dialed, std::uint32_t first_id) {
  std::erase_if(offered_, [&](const auto& entry) {
    return entry.first >= first_id &&
           std::ranges::count(dialed.lanes, entry.second.lock(), &Dialed::Entry::lane) == 0;
  });
}

std::vector<KeyReply> Dialer::ask_keys(const std::vector<KeyRequest>& keys,
                                       const transport::Handshake& handshake) {
  Dialed none;
  exchange(none, handshake, keys);
  return std::move(answer_.keys);
}

Dialed Dialer::create_lanes(const std::vector<PortPair>& pairs, RouteChecks& routes) const {
  Dialed dialed;
  for (const PortPair& pair : pairs) {
    if (ports_.compatible(pair)) {
      routes.start(pair, ports_.path(pair));
    } else {
      dialed.failures[pair] = "a port is down";
    }
  }
  std::optional<Error> over_limit;
  for (const PortPair& pair : pairs) {
    if (dialed.failures.contains(pair)) continue;
    if (const int number = routes.result(pair); number != 0) {
      dialed.failures[pair] = "no route: " + errno_text(number);
      continue;
    }
    try {
      dialed.lanes.push_back({pair, Lane::create(*poller_, hardware_->ports[pair.local], peer_)});
    } catch (const Error& error) {
      dialed.failures[pair] = error.what();
      if (error.code() == ErrorCode::LimitExceeded) over_limit = error;
    }
  }
  drop_failed(dialed);
  if (dialed.lanes.empty() && over_limit) throw Error(*over_limit);
  return dialed;
}

void Dialer::exchange(Dialed& dialed, const transport::Handshake& handshake,
                      const std::vector<KeyRequest>& keys) {
  Offer offer{.channel = answer_.channel, .keys = keys};
  std::erase_if(offered_, [](const auto& entry) { return entry.second.expired(); });
  for (const auto& [id, lane] : offered_) offer.keep.push_back(id);
  for (const auto& [pair, lane] : dialed.lanes) {
    offered_[++last_id_] = lane;
    offer.queues.push_back({.reader_port = ports_.local[pair.local],
                            .owner_port = static_cast<std::uint32_t>(pair.remote),
                            .reader = lane->end(),
                            .id = last_id_});
  }
  Answer answer = decode_answer(handshake(encode(offer)));
  const bool is_first = offer.channel == 0;
  if (!is_first && answer.owner != answer_.owner) {
    fail(ErrorCode::PeerLost, "{} was restarted during the RDMA handshake", peer_);
  }
  // Imported regions were checked against the devices of the first answer.
  const bool same_devices =
      is_first || std::ranges::equal(answer.ports, answer_.ports, {}, &PortAddress::device,
                                     &PortAddress::device);
  if (answer.channel == 0 || !same_devices || answer.queues.size() != dialed.lanes.size() ||
      answer.keys.size() != keys.size()) {
    invalid("the RDMA answer of {} does not match the offer", peer_);
  }
  answer_ = std::move(answer);
  ports_.owner = answer_.ports;
  for (std::size_t i = 0; i < dialed.lanes.size(); ++i) {
    start_lane(dialed.lanes[i], answer_.queues[i], dialed);
  }
  drop_failed(dialed);
}

void Dialer::start_lane(const Dialed::Entry& entry, const QueueReply& reply, Dialed& dialed) const {
  const Path route = ports_.path(entry.pair);
  if (!reply.owner || !compatible(route.local, route.remote)) {
    dialed.failures[entry.pair] = "the peer refused: " + reply.refusal;
    return;
  }
  const std::vector<Chunks>& probe_keys = answer_.probe.devices;
  if (route.remote.device >= probe_keys.size() || probe_keys[route.remote.device].empty()) {
    dialed.failures[entry.pair] = "the peer's device registers no memory";
    return;
  }
  try {
    entry.lane->connect(route, *reply.owner, reply.takes_messages);
  } catch (const Error& error) {
    dialed.failures[entry.pair] = error.what();
  }
}

void Dialer::probe_lanes(Dialed& dialed, Seconds timeout, const Deadline& deadline) const {
  std::vector<std::shared_ptr<Lane>> lanes;
  lanes.reserve(dialed.lanes.size());
  for (const Dialed::Entry& entry : dialed.lanes) lanes.push_back(entry.lane);
  const auto failures = probe(*hardware_, answer_, lanes, timeout, deadline);
  for (std::size_t i = 0; i < failures.size(); ++i) {
    if (const auto& failure = failures[i]) dialed.failures[dialed.lanes[i].pair] = *failure;
  }
  drop_failed(dialed);
}

std::string format_path(const Path& path) {
  return fmt::format("{} to {}", format_address(path.local), format_address(path.remote));
}

}  // namespace shardwire::verbs
