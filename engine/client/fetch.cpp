#include "engine/client/fetch.hpp"

#include <algorithm>
#include <map>
#include <unordered_map>
#include <utility>

#include "engine/read/retry.hpp"
#include "engine/read/share_reader.hpp"
#include "gpu/streams.hpp"

namespace shardwire::engine {
namespace {

std::vector<std::string> keys_of(const std::vector<Request>& requests) {
  std::vector<std::string> keys;
  keys.reserve(requests.size());
  for (const Request& request : requests) keys.push_back(request.key);
  return keys;
}

/// The requests of a fetch that are leased together: those of one share, or all that were put.
struct RequestGroup {
  explicit RequestGroup(ClientCore& client) : leases(client) {}

  std::vector<std::size_t> positions;
  std::vector<Request> requests;
  ShareViewPtr view;
  std::unique_ptr<ShareReader> share;
  std::optional<std::uint64_t> share_version;
  std::vector<Located> located;
  std::unique_ptr<ReadPlan> puts;
  std::unique_ptr<Replicas> replicas;
  LeaseSet leases;

  [[nodiscard]] LeasedPlan leased_plan() {
    if (share) return share->leased_plan(leases, share_version.value());
    return {puts.get(), &leases, 0,
            [this](std::size_t target, const SourceIds&) { return std::vector{located[target]}; },
            replicas.get()};
  }
};

void lease_puts(ClientCore& client, RequestGroup& group, Lookup lookup, const Deadline& deadline) {
  Seconds answer_limit = client.failover_after;
  retry_with_other_sources(deadline, [&]() -> std::optional<Error> {
    if (group.puts) lookup = client.catalog.find(keys_of(group.requests), deadline);
    group.located.clear();
    std::unordered_map<std::string_view, std::size_t> first_with_key;
    for (const Request& request : group.requests) {
      const std::size_t i = group.located.size();
      const std::size_t first = first_with_key.try_emplace(request.key, i).first->second;
      group.located.push_back(first < i ? group.located[first]
                                        : locate_put(request.key, lookup.puts.at(request.key)));
      group.located.back().require();
    }
    group.puts.reset();
    group.puts = std::make_unique<ReadPlan>(
        client, std::make_shared<Destinations>(client.data_path, group.requests, group.located),
        group.located, deadline);
    group.replicas = std::make_unique<Replicas>(group.located);
    ++client.plans_built;
    if (const auto failure = group.leases.ask(*group.puts, 0, answer_limit, deadline)) {
      if (failure->silent) answer_limit *= 2;
      group.leases.release();
      return failure->error;
    }
    if (group.leases.granted()) return {};
    // A withdrawn put's record leaves the registry a moment after its lease is refused.
    group.leases.reserve_puts();
    return Error(ErrorCode::VersionRevoked, "its volumes no longer offer the version looked up");
  });
}

/// Waits for one share at a time, and with no other lease held: its trainer may have to retract
/// something else before it can publish.
void lease_all(ClientCore& client, std::map<std::string, RequestGroup>& groups,
               const Lookup& lookup, const Deadline& deadline) {
  std::vector<RequestGroup*> shares;
  for (auto& [name, group] : groups) {
    if (!group.view) continue;
    group.share = std::make_unique<ShareReader>(client, name, group.requests);
    shares.push_back(&group);
  }
  const auto granted = [&](RequestGroup* group) {
    const ShareReader::Wanted wanted{.waits_for_ranks = false,
                                     .waits_for_version = group == shares.front()};
    group->share_version =
        group->share->acquire(group->leases, wanted, std::exchange(group->view, nullptr), deadline);
    return group->share_version.has_value();
  };
  while (true) {
    const auto refused = std::ranges::find_if_not(shares, granted);
    if (refused == shares.end()) break;
    std::iter_swap(shares.begin(), refused);
    for (RequestGroup* other : std::span(shares).subspan(1)) other->leases.release();
    deadline.check("waiting for all the shares to be readable at once");
  }
  if (const auto puts = groups.find(""); puts != groups.end()) {
    lease_puts(client, puts->second, lookup, deadline);
  }
}

/// A plan checks the keys that share a destination, and it sees only its own group.
void check_no_ties_between(const std::map<std::string, RequestGroup>& groups) {
  if (groups.size() < 2) return;
  std::map<const void*, std::pair<const RequestGroup*, const Request*>> by_address;
  for (const auto& [name, group] : groups) {
    for (const Request& request : group.requests) {
      if (!request.out || request.out->num_elements() == 0) continue;
      const auto [first_group, first] =
          by_address.try_emplace(request.out->data, &group, &request).first->second;
      if (first_group != &group) {
        invalid("the destinations of '{}' and '{}' overlap", first->key, request.key);
      }
    }
  }
}

Fetched fetch_unnamed(ClientCore& client, const std::vector<Request>& requests,
                      const ReadOptions& options, const Deadline& deadline,
                      const gpu::Events& launched) {
  const auto start = Clock::now();
  check_destinations(requests);
  deadline.check("before the read could start");
  gpu::await_streams(gpus_of(requests), options.streams, deadline, launched);
  const Lookup lookup = client.catalog.find(keys_of(requests), deadline);
  std::map<std::string, RequestGroup> groups;
  for (std::size_t i = 0; i < requests.size(); ++i) {
    const ShareViewPtr view = lookup.share_of(requests[i].key);
    if (view && !view->run().complete()) lookup.locate(requests[i].key).require();
    RequestGroup& group = groups.try_emplace(view ? view->run().name : "", client).first->second;
    group.view = view;
    group.positions.push_back(i);
    group.requests.push_back(requests[i]);
  }
  check_no_ties_between(groups);

  lease_all(client, groups, lookup, deadline);
  std::vector<LeasedPlan> leased_plans;
  leased_plans.reserve(groups.size());
  for (auto& [name, group] : groups) leased_plans.push_back(group.leased_plan());

  Fetched fetched{std::vector<Value>(requests.size()),
                  Reading(client, leased_plans, options, start, deadline).run()};
  auto leased = leased_plans.begin();
  for (const auto& [name, group] : groups) {
    const auto& targets = (leased++)->plan->destinations()->targets();
    for (std::size_t i = 0; i < group.positions.size(); ++i) {
      Value& value = fetched.values[group.positions[i]] = targets[i].value;
      value.version = group.share_version.value_or(value.version);
      fetched.report.version = std::max(fetched.report.version, value.version);
    }
  }
  return fetched;
}

}  // namespace

Fetched fetch(ClientCore& client, const std::vector<Request>& requests, const ReadOptions& options,
              const Deadline& deadline, const gpu::Events& launched) {
  try {
    Fetched fetched = client.get_meter.traffic.calls.measure(
        [&] { return fetch_unnamed(client, requests, options, deadline, launched); });
    client.get_meter.add(fetched.report);
    return fetched;
  } catch (const Error& error) {
    // Errors about a key name it already; those about a peer do not.
    const ErrorCode code = error.code();
    if (requests.empty() || code == ErrorCode::InvalidArgument || code == ErrorCode::KeyNotFound ||
        code == ErrorCode::Incomplete) {
      throw;
    }
    const std::string others =
        requests.size() > 1 ? fmt::format(" and {} more", requests.size() - 1) : "";
    throw in_context(fmt::format("cannot read '{:.200}'{}", requests.front().key, others), error);
  }
}

}  // namespace shardwire::engine
