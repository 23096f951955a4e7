#include "verbs/connect.hpp"

#include <algorithm>
#include <chrono>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/text.hpp"
#include "verbs/channel.hpp"
#include "verbs/handshake/pairing.hpp"
#include "verbs/probe.hpp"
#include "verbs/routes.hpp"

namespace shardwire::verbs {
namespace {

constexpr std::chrono::milliseconds kRouteTimeout{250};
/// Outlasts a queue pair's ACK timeout of 537 ms, so that a lost probe is sent again. Two tries and
/// a second for dead routes come to 2.5 s.
constexpr std::chrono::milliseconds kProbeTimeout{750};
constexpr std::chrono::milliseconds kOnlyTryTimeout{1000};
constexpr std::size_t kReasonsShown = 4;

std::string list_ports(const std::vector<PortAddress>& ports) {
  std::vector<std::string> names;
  names.reserve(ports.size());
  for (const PortAddress& port : ports) names.push_back(format_address(port));
  return join(names, ", ", kReasonsShown);
}

class Connector : Immovable {
 public:
  Connector(const Hardware& hardware, Poller& poller, std::string peer,
            transport::Handshake handshake, Deadline deadline)
      : hardware_(&hardware),
        poller_(&poller),
        peer_(std::move(peer)),
        handshake_(std::move(handshake)),
        deadline_(std::move(deadline)),
        local_(hardware.addresses()),
        answer_(decode_answer(handshake_(encode(Offer())))) {}

  std::shared_ptr<transport::Channel> connect() {
    const std::vector<PortPair> all = rank_pairs(local_, answer_.ports);
    if (all.empty()) {
      fail(ErrorCode::Unsupported, "no RDMA port here matches one of {}: it has {}, and we have {}",
           peer_, list_ports(answer_.ports), list_ports(local_));
    }
    Candidates working;
    const std::vector<PortPair> likely = disjoint_pairs(all);
    if (likely.size() < all.size()) {
      check_routes(likely);
      // Waiting out a dead route now and others later would cost twice the time.
      if (!routes_.end_within(kRouteTimeout)) check_routes(all);
      working = attempt(likely, kProbeTimeout);
      if (working.empty()) working = attempt(all, kProbeTimeout);
    } else {
      working = attempt(all, kOnlyTryTimeout);
    }
    if (working.empty()) {
      check_deadline();
      fail(ErrorCode::Unsupported,
           "no RDMA path reaches {} ({}); check the cabling and routes, or name other devices",
           peer_, explain_failures());
    }
    return make_channel(working);
  }

 private:
  struct Candidate {
    PortPair pair;
    std::shared_ptr<Lane> lane;
    std::size_t index = 0;  ///< Among the lanes of its pair.
  };
  using Candidates = std::vector<Candidate>;

  [[nodiscard]] Path path(const PortPair& pair) const {
    return {.port = &hardware_->ports[pair.local],
            .local = local_[pair.local],
            .remote = answer_.ports[pair.remote]};
  }

  [[nodiscard]] std::string name(const PortPair& pair) const {
    return fmt::format("{} to {}", format_address(local_[pair.local]),
                       format_address(answer_.ports[pair.remote]));
  }

  void check_deadline() const { deadline_.check(fmt::format("connecting to {} by RDMA", peer_)); }

  void check_routes(const std::vector<PortPair>& pairs) {
    for (const PortPair& pair : pairs) routes_.start(pair, path(pair));
  }

  Candidates attempt(const std::vector<PortPair>& pairs, Seconds timeout) {
    check_deadline();
    failures_.clear();
    Candidates candidates = create_lanes(pairs);
    if (candidates.empty()) return {};
    exchange(candidates);
    probe_lanes(candidates, timeout);
    return candidates;
  }

  Candidates create_lanes(const std::vector<PortPair>& pairs) {
    check_routes(pairs);
    Candidates candidates;
    std::optional<Error> over_limit;
    for (const PortPair& pair : pairs) {
      if (const int number = routes_.result(pair); number != 0) {
        failures_[pair] = "no route: " + errno_text(number);
        continue;
      }
      try {
        const Port& port = hardware_->ports[pair.local];
        const auto count =
            std::min<std::size_t>(port.settings.queue_pairs, kMaxPairs / pairs.size());
        for (std::size_t index = 0; index < count; ++index) {
          candidates.push_back({pair, Lane::create(*poller_, port, peer_), index});
        }
      } catch (const Error& error) {
        failures_[pair] = error.what();
        if (error.code() == ErrorCode::LimitExceeded) over_limit = error;
      }
    }
    drop_failed(candidates);
    if (candidates.empty() && over_limit) throw Error(*over_limit);
    return candidates;
  }

  void exchange(Candidates& candidates) {
    Offer offer;
    for (const auto& [pair, lane, index] : candidates) {
      offer.queues.push_back({.reader_port = local_[pair.local],
                              .owner_port = static_cast<std::uint32_t>(pair.remote),
                              .reader = lane->end()});
    }
    Answer answer = decode_answer(handshake_(encode(offer)));
    if (answer.owner != answer_.owner) {
      fail(ErrorCode::PeerLost, "{} was restarted during the RDMA handshake", peer_);
    }
    if (answer.ports.size() != answer_.ports.size() || answer.queues.size() != candidates.size()) {
      invalid("the RDMA answer of {} does not match the offer", peer_);
    }
    answer_ = std::move(answer);
    for (std::size_t i = 0; i < candidates.size(); ++i)
      start_lane(candidates[i], answer_.queues[i]);
    drop_failed(candidates);
  }

  void start_lane(const Candidate& candidate, const QueueReply& reply) {
    const Path route = path(candidate.pair);
    if (!reply.owner || !compatible(route.local, route.remote)) {
      failures_[candidate.pair] = "the peer refused: " + reply.refusal;
      return;
    }
    try {
      candidate.lane->connect(route, *reply.owner);
    } catch (const Error& error) {
      failures_[candidate.pair] = error.what();
    }
  }

  void probe_lanes(Candidates& candidates, Seconds timeout) {
    std::vector<std::shared_ptr<Lane>> lanes;
    for (const Candidate& candidate : candidates) lanes.push_back(candidate.lane);
    const auto failures = probe(*hardware_, answer_, lanes, timeout, deadline_);
    for (std::size_t i = 0; i < failures.size(); ++i) {
      if (const auto& failure = failures[i]) failures_[candidates[i].pair] = *failure;
    }
    drop_failed(candidates);
  }

  void drop_failed(Candidates& candidates) const {
    std::erase_if(candidates, [&](const Candidate& one) { return failures_.contains(one.pair); });
  }

  [[nodiscard]] std::string explain_failures() const {
    std::vector<std::string> reasons;
    reasons.reserve(failures_.size());
    for (const auto& [pair, reason] : failures_) reasons.push_back(name(pair) + ": " + reason);
    return join(reasons, "; ", kReasonsShown);
  }

  /// Ports of one name are meant to be a rail. Other pairs fail on any rail fabric.
  void warn_of_lost_rails() const {
    for (const auto& [pair, reason] : failures_) {
      if (local_[pair.local].name != answer_.ports[pair.remote].name) continue;
      log(LogLevel::Warning,
          fmt::format("reading {} without the rail {}: {}", peer_, name(pair), reason));
    }
  }

  [[nodiscard]] std::shared_ptr<transport::Channel> make_channel(Candidates& working) const {
    std::vector<PortPair> pairs;
    for (const Candidate& candidate : working) pairs.push_back(candidate.pair);
    const std::vector<PortPair> rails = disjoint_pairs(pairs);
    // Jobs take the lanes in turn, so neighbours should be on different rails.
    std::ranges::sort(working, {},
                      [](const Candidate& one) { return std::pair(one.index, one.pair); });
    std::vector<std::shared_ptr<Lane>> lanes;
    for (const Candidate& candidate : working) {
      if (std::ranges::count(rails, candidate.pair) > 0) lanes.push_back(candidate.lane);
    }
    for (const PortPair& pair : rails) {
      log(LogLevel::Debug, fmt::format("reading {} over {}", peer_, name(pair)));
    }
    if (!failures_.empty()) {
      log(LogLevel::Info, fmt::format("some RDMA paths to {} fail: {}", peer_, explain_failures()));
    }
    warn_of_lost_rails();
    return std::make_shared<StripedChannel>(peer_, answer_.owner, answer_.ports, std::move(lanes));
  }

  const Hardware* hardware_;
  Poller* poller_;
  std::string peer_;
  transport::Handshake handshake_;
  Deadline deadline_;
  std::vector<PortAddress> local_;
  Answer answer_;
  RouteChecks routes_;
  std::map<PortPair, std::string> failures_;
};

}  // namespace

std::shared_ptr<transport::Channel> connect_to_owner(const Hardware& hardware, Poller& poller,
                                                     const std::string& peer,
                                                     const transport::Handshake& handshake,
                                                     const Deadline& deadline) {
  return Connector(hardware, poller, peer, handshake, deadline).connect();
}

}  // namespace shardwire::verbs
