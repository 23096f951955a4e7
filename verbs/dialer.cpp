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

Dialer::Dialer(const Hardware& hardware, Poller& poller, std::string peer)
    : hardware_(&hardware), poller_(&poller), peer_(std::move(peer)) {}

void Dialer::refresh(const transport::Handshake& handshake) {
  local_ = hardware_->addresses();
  Dialed none;
  exchange(none, handshake);
}

Dialed Dialer::open(const std::vector<PortPair>& pairs, RouteChecks& routes,
                    const transport::Handshake& handshake, Seconds probe_timeout,
                    const Deadline& deadline) {
  Dialed dialed = create_lanes(pairs, routes);
  if (dialed.lanes.empty()) return dialed;
  exchange(dialed, handshake);
  probe_lanes(dialed, probe_timeout, deadline);
  return dialed;
}

Path Dialer::path(const PortPair& pair) const {
  return {.port = &hardware_->ports[pair.local],
          .local = local_[pair.local],
          .remote = answer_.ports[pair.remote]};
}

Dialed Dialer::create_lanes(const std::vector<PortPair>& pairs, RouteChecks& routes) const {
  Dialed dialed;
  for (const PortPair& pair : pairs) {
    if (compatible(local_[pair.local], answer_.ports[pair.remote])) {
      routes.start(pair, path(pair));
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

void Dialer::exchange(Dialed& dialed, const transport::Handshake& handshake) {
  Offer offer{.channel = answer_.channel};
  std::erase_if(offered_, [](const auto& entry) { return entry.second.expired(); });
  for (const auto& [id, lane] : offered_) offer.keep.push_back(id);
  for (const auto& [pair, lane] : dialed.lanes) {
    offered_[++last_id_] = lane;
    offer.queues.push_back({.reader_port = local_[pair.local],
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
  if (answer.channel == 0 || !same_devices || answer.queues.size() != dialed.lanes.size()) {
    invalid("the RDMA answer of {} does not match the offer", peer_);
  }
  answer_ = std::move(answer);
  for (std::size_t i = 0; i < dialed.lanes.size(); ++i) {
    start_lane(dialed.lanes[i], answer_.queues[i], dialed);
  }
  drop_failed(dialed);
}

void Dialer::start_lane(const Dialed::Entry& entry, const QueueReply& reply, Dialed& dialed) const {
  const Path route = path(entry.pair);
  if (!reply.owner || !compatible(route.local, route.remote)) {
    dialed.failures[entry.pair] = "the peer refused: " + reply.refusal;
    return;
  }
  try {
    entry.lane->connect(route, *reply.owner);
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
