#include "engine/lease_set.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/mailbox.hpp"
#include "core/random.hpp"
#include "endpoint/generation.hpp"

namespace shardwire::engine {
namespace {

using Replies = Mailbox<std::pair<std::size_t, net::Reply>>;

net::Connection::ReplyHandler deliver_to(const std::shared_ptr<Replies>& replies,
                                         std::size_t index) {
  return [replies, index](net::Reply reply) { replies->push({index, std::move(reply)}); };
}

std::vector<std::uint32_t> buffers_of(const LeaseSet& leases) {
  std::vector<std::uint32_t> buffers;
  for (const wire::LeaseStateT& state : leases.states()) buffers.push_back(state.buffer);
  return buffers;
}

}  // namespace

LeaseSet::~LeaseSet() {
  release();
}

void LeaseSet::release() {
  for (const Lease& lease : std::exchange(leases_, {})) {
    if (lease.peer) {
      lease.peer->notify(wire::Verb::Release, net::encode(wire::ReleaseT{.leases = {lease.id}}));
    }
  }
}

/// Keeps the leases that the plan still needs, so that asking again replaces them with no gap.
void LeaseSet::match(const ReadPlan& plan) {
  std::map<std::pair<std::uint64_t, std::uint64_t>, Lease*> existing;
  for (Lease& lease : leases_) {
    if (!lease.peer->lost()) existing[{lease.peer->address().id, lease.member}] = &lease;
  }
  std::vector<std::shared_ptr<endpoint::Peer>> peers;
  for (const auto& supplier : plan.suppliers()) peers.push_back(endpoint_.peer(supplier.owner));

  std::vector<Lease> matched;
  for (const ReadPlan::Supplier& supplier : plan.suppliers()) {
    const auto kept = existing.find({supplier.owner.id, supplier.member});
    matched.push_back(kept != existing.end()
                          ? std::move(*kept->second)
                          : Lease{peers[matched.size()], random_id(), supplier.member});
  }
  release();
  leases_ = std::move(matched);
}

void LeaseSet::ask(const ReadPlan& plan, wire::Verb verb, const MakeRequest& request,
                   const Deadline& deadline) {
  match(plan);
  const auto replies = std::make_shared<Replies>();
  for (std::size_t i = 0; i < leases_.size(); ++i) {
    leases_[i].peer->call(verb, request(leases_[i], plan.suppliers()[i]), deliver_to(replies, i));
  }
  std::vector<bool> answered(leases_.size());
  for (std::size_t count = 0; count < leases_.size(); ++count) {
    const auto reply = replies->try_pop(deadline);
    if (!reply) {
      const Lease& silent =
          leases_[std::find(answered.begin(), answered.end(), false) - answered.begin()];
      deadline.fail_timeout("waiting for the volume at " + silent.peer->address().address);
    }
    leases_[reply->first].state = net::decode<wire::LeaseStateT>(reply->second.body());
    answered[reply->first] = true;
  }
}

bool LeaseSet::ask_for_puts(const ReadPlan& plan, const Deadline& deadline) {
  const auto request = [](const Lease& lease, const ReadPlan::Supplier& supplier) {
    wire::LeaseKeysT keys{.lease = lease.id};
    for (const ManifestPtr& manifest : supplier.manifests)
      keys.publications.push_back(manifest->id);
    return net::encode(keys);
  };
  ask(plan, wire::Verb::LeaseKeys, request, deadline);
  if (granted()) return true;
  // Asking for nothing turns a lease into a reservation, so the next attempt cannot miss there.
  for (const Lease& lease : leases_) {
    if (!lease.state.granted) continue;
    lease.peer->notify(wire::Verb::LeaseKeys, net::encode(wire::LeaseKeysT{.lease = lease.id}));
  }
  return false;
}

std::uint64_t LeaseSet::ask_for_version(const ReadPlan& plan, std::uint64_t min_version,
                                        const Deadline& deadline) {
  const auto request = [&](const Lease& lease, const ReadPlan::Supplier& /*supplier*/) {
    return net::encode(
        wire::LeaseShareT{.lease = lease.id, .member = lease.member, .min_version = min_version});
  };
  ask(plan, wire::Verb::LeaseShare, request, deadline);
  std::uint64_t highest = min_version;
  for (const Lease& lease : leases_) highest = std::max(highest, lease.state.version);
  return highest;
}

void LeaseSet::await_version(std::uint64_t version, const Deadline& deadline) {
  const auto replies = std::make_shared<Replies>();
  std::size_t waiting = 0;
  for (const Lease& lease : leases_) {
    if (lease.state.granted) continue;
    const wire::LeaseShareT request{
        .lease = lease.id, .member = lease.member, .min_version = version, .wait = true};
    lease.peer->call(wire::Verb::LeaseShare, net::encode(request), deliver_to(replies, waiting++));
  }
  for (; waiting > 0; --waiting) {
    const auto reply = replies->try_pop(deadline);
    if (!reply || reply->second.error) return;
    const auto state = net::decode<wire::LeaseStateT>(reply->second.body());
    if (!state.granted || state.version != version) return;
  }
}

bool LeaseSet::granted() const {
  return std::ranges::all_of(leases_, [](const Lease& lease) { return lease.state.granted; });
}

std::vector<wire::LeaseStateT> LeaseSet::states() const {
  std::vector<wire::LeaseStateT> states;
  states.reserve(leases_.size());
  for (const Lease& lease : leases_) states.push_back(lease.state);
  return states;
}

std::vector<endpoint::Batch*> LeaseSet::generation_reads() {
  std::vector<endpoint::Batch*> reads;
  for (Lease& lease : leases_) {
    lease.word = endpoint_.scratch().allocate(endpoint::kGenerationBytes);
    const endpoint::ReadItem item{
        lease.state.word_region,
        lease.word.region,
        {lease.state.word_offset, lease.word.offset, endpoint::kGenerationBytes}};
    lease.word_read = std::make_unique<endpoint::Batch>(endpoint_, lease.peer->address(),
                                                        std::vector{item}, Method::Direct);
    reads.push_back(lease.word_read.get());
  }
  return reads;
}

void LeaseSet::check_generations() const {
  for (const Lease& lease : leases_) {
    if (std::memcmp(lease.word.data(), &lease.state.generation, endpoint::kGenerationBytes) == 0)
      continue;
    const std::string& address = lease.peer->address().address;
    if (lease.peer->lost()) fail(ErrorCode::PeerLost, "lost the volume at {} mid-read", address);
    fail(ErrorCode::VersionRevoked,
         "the volume at {} took this version back before the read had finished; read again, or "
         "give the volume more patience",
         address);
  }
}

Report read_leased(endpoint::Endpoint& endpoint, std::span<const LeasedPlan> plans,
                   Clock::time_point planning_since, const Deadline& deadline,
                   const endpoint::Progress& progress) {
  std::vector<endpoint::Batch*> reads;
  std::vector<endpoint::Batch*> generations;
  for (const auto& [plan, leases] : plans) {
    std::ranges::copy(plan->batches(buffers_of(*leases)), std::back_inserter(reads));
    std::ranges::copy(leases->generation_reads(), std::back_inserter(generations));
  }
  // However this ends, the plan keeps no memory of the owners, who may be waiting to free it.
  const std::shared_ptr<void> rest(
      nullptr, [&](void*) { std::ranges::for_each(reads, &endpoint::Batch::rest); });
  for (endpoint::Batch* batch : generations) batch->bind(deadline);
  for (endpoint::Batch* batch : reads) batch->bind(deadline);
  const auto check_leases = [&] {
    endpoint::transfer(endpoint, generations, deadline);
    for (const LeasedPlan& leased : plans) leased.leases->check_generations();
  };
  try {
    for (const auto& [plan, leases] : plans) plan->check_ties(buffers_of(*leases), deadline);
  } catch (const Error& error) {
    // Keys that were overwritten between their two reads differ too, for another reason.
    if (error.code() == ErrorCode::InvalidArgument) check_leases();
    throw;
  }

  const auto start = Clock::now();
  Report report = endpoint::transfer(endpoint, reads, deadline, progress);
  try {
    check_leases();
  } catch (const Error& error) {
    throw Error(error.code(), error.what(), report.useful_bytes > 0);
  }
  report.plan_time = start - planning_since;
  report.transfer_time = Clock::now() - start;
  return report;
}

}  // namespace shardwire::engine
