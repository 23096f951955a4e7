#include "verbs/connect.hpp"

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <functional>
#include <string>
#include <utility>

#include "core/fail.hpp"
#include "core/random.hpp"
#include "core/text.hpp"
#include "verbs/channel.hpp"
#include "verbs/handshake/pairing.hpp"
#include "verbs/handshake/timeouts.hpp"
#include "verbs/rails.hpp"
#include "verbs/routes.hpp"

namespace shardwire::verbs {
namespace {

using Pairs = std::vector<PortPair>;

constexpr std::chrono::milliseconds kRouteTimeout{250};
constexpr std::size_t kSingleTries = 2;
constexpr std::size_t kMostOpeners = 16;
constexpr std::size_t kReasonsShown = 4;

std::string list_ports(const std::vector<PortAddress>& ports) {
  std::vector<std::string> names;
  names.reserve(ports.size());
  for (const PortAddress& port : ports) names.push_back(format_address(port));
  return join(names, ", ", kReasonsShown);
}

std::string explain_failures(const Dialer& dialer, const Dialed& dialed) {
  std::vector<std::string> reasons;
  reasons.reserve(dialed.failures.size());
  for (const auto& [pair, reason] : dialed.failures) {
    reasons.push_back(format_path(dialer.ports().path(pair)) + ": " + reason);
  }
  return join(reasons, "; ", kReasonsShown);
}

/// Returns the lanes of the first try that has any, with the failures of all.
Dialed find_lanes(Dialer& dialer, const std::vector<Pairs>& tries,
                  const transport::Handshake& handshake, const Deadline& deadline) {
  const std::string activity = fmt::format("connecting to {} by RDMA", dialer.peer());
  RouteChecks routes;
  const auto check_routes = [&](const Pairs& pairs) {
    for (const PortPair& pair : pairs) routes.start(pair, dialer.ports().path(pair));
  };
  Dialed found;
  for (std::size_t i = 0; i < tries.size() && found.lanes.empty(); ++i) {
    deadline.check(activity);
    check_routes(tries[i]);
    // Waiting out a dead route now and others later would cost twice the time.
    if (i + 1 < tries.size() && !routes.end_within(kRouteTimeout)) check_routes(tries[i + 1]);
    Dialed dialed =
        dialer.open(tries[i], routes, handshake,
                    tries.size() == 1 ? timeouts().only_probe : timeouts().probe, deadline);
    for (const PortPair& pair : tries[i]) found.failures.erase(pair);
    found.failures.merge(dialed.failures);
    found.lanes = std::move(dialed.lanes);
  }
  if (!found.lanes.empty()) return found;
  deadline.check(activity);
  fail(ErrorCode::Unsupported,
       "no RDMA path reaches {} ({}); check the cabling and routes, or name other devices",
       dialer.peer(), explain_failures(dialer, found));
}

/// The pairs that work come first, and last those with a port that is down, since it may come back.
Pairs choose_rails(const Dialer& dialer, const Dialed& found, const Pairs& ranked) {
  Pairs pairs;
  for (const Dialed::Entry& entry : found.lanes) pairs.push_back(entry.pair);
  for (const Pairs& more : {ranked, dialer.ports().possible_pairs()}) {
    pairs.insert(pairs.end(), more.begin(), more.end());
  }
  return disjoint_pairs(pairs);
}

}  // namespace

Connector::Connector(const Hardware& hardware, Poller& poller, GpuDirect& gpu_direct)
    : hardware_(&hardware),
      poller_(&poller),
      gpu_direct_(&gpu_direct),
      turn_(random_id()),
      openers_("shardwire-rail", kMostOpeners) {}

std::shared_ptr<transport::Channel> Connector::connect(const transport::Remote& remote,
                                                       const transport::Handshake& handshake,
                                                       const Deadline& deadline) {
  auto dialer = std::make_unique<Dialer>(*hardware_, *poller_, remote.address);
  dialer->refresh(handshake);
  Pairs ranked = rank_pairs(dialer->ports().local, dialer->ports().owner);
  if (ranked.empty()) {
    fail(ErrorCode::Unsupported, "no RDMA port here matches one of {}: it has {}, and we have {}",
         remote.address, list_ports(dialer->ports().owner), list_ports(dialer->ports().local));
  }
  const Pairs likeliest = disjoint_pairs(ranked);
  std::ranges::stable_partition(
      ranked, [&](const PortPair& pair) { return history_.is_cabled(dialer->ports().path(pair)); });

  Dialed found = find_lanes(*dialer, plan_tries(*dialer, ranked), handshake, deadline);
  const Pairs pairs = choose_rails(*dialer, found, ranked);
  const auto is_among = [](const Pairs& some) {
    return [&some](const Dialed::Entry& entry) { return std::ranges::count(some, entry.pair) > 0; };
  };
  const bool has_spare = std::erase_if(found.lanes, std::not_fn(is_among(pairs))) > 0;
  dialer->keep_only(found);
  if (has_spare || !found.failures.empty()) dialer->refresh(handshake);
  if (std::ranges::none_of(found.lanes, is_among(likeliest))) {
    for (const Dialed::Entry& entry : found.lanes)
      history_.note_cabling(dialer->ports().path(entry.pair));
  }

  const std::uint64_t owner = dialer->owner();
  std::vector<PortAddress> owner_ports = dialer->ports().owner;
  return std::make_shared<StripedChannel>(
      remote.address, owner, std::move(owner_ports),
      Rails::create({&history_, &openers_, gpu_direct_}, std::move(dialer), remote, pairs, found));
}

std::vector<Pairs> Connector::plan_tries(const Dialer& dialer, const Pairs& ranked) {
  Pairs rails = disjoint_pairs(ranked);
  const auto doubted = std::ranges::stable_partition(rails, [&](const PortPair& pair) {
    return history_.standing(dialer.ports().path(pair)) == PortHistory::Standing::Trusted;
  });
  if (const std::size_t trusted = rails.size() - doubted.size(); trusted > 0) {
    std::rotate(rails.begin(), rails.begin() + static_cast<std::ptrdiff_t>(turn_++ % trusted),
                doubted.begin());
  }
  std::vector<Pairs> tries;
  for (std::size_t i = 0; i < std::min(rails.size(), kSingleTries); ++i)
    tries.push_back({rails[i]});
  if (tries.size() < ranked.size()) tries.push_back(ranked);
  return tries;
}

}  // namespace shardwire::verbs
