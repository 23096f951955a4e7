#include "engine/read/lease_set.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/random.hpp"
#include "datapath/memory/generation.hpp"
#include "datapath/transfer/connecting.hpp"

namespace shardwire::engine {
namespace {

/// Adds its lifetime to `total`.
Hold stopwatch(Clock::duration& total) {
  return on_release([&total, start = Clock::now()] { total += Clock::now() - start; });
}

std::uint64_t whole_milliseconds(Seconds duration) {
  return std::chrono::ceil<std::chrono::milliseconds>(duration).count();
}

}  // namespace

Lease::Lease(datapath::DataPath& data_path, const PlanSource& source)
    : data_path_(data_path),
      peer_(data_path.peer(source.owner)),
      id_{random_id()},
      member_(source.member) {}

Lease::~Lease() {
  peer_->notify(wire::Verb::Release, net::encode(wire::ReleaseT{.leases = {id_}}));
}

bool Lease::covers(const PlanSource& source, std::uint64_t version) const {
  if (!state_.granted) return false;
  if (member_ != MemberId::None) {
    return state_.version == version && state_.manifest == source.manifests.front()->id &&
           (source.copies_only || !state_.copies_only);
  }
  return std::ranges::all_of(source.manifests, [&](const ManifestPtr& put) {
    return publications_.contains(put->publication());
  });
}

std::optional<std::uint32_t> Lease::versions_since(std::uint64_t base) const {
  if (!state_.granted) return {};
  if (base == state_.version) return 0;
  const auto found = std::ranges::find(state_.bases, base);
  if (found == state_.bases.end()) return {};
  return found - state_.bases.begin() + 1;
}

datapath::Requests::Request Lease::request(const PlanSource& source, std::uint64_t min_version,
                                           Seconds silence_limit) {
  const bool arriving = std::exchange(state_, {}).arriving;
  const VolumeId volume = peer_->address().id;
  if (member_ != MemberId::None) {
    copies_only_ &= source.copies_only;
    const wire::LeaseShareT request{.lease = id_,
                                    .member = member_,
                                    .min_version = min_version,
                                    .volume = volume,
                                    .entries = arriving ? source.entries_needed : 0,
                                    .silence_limit_ms = whole_milliseconds(silence_limit),
                                    .copies_only = copies_only_};
    return {peer_, wire::Verb::LeaseShare, net::encode(request)};
  }
  for (const ManifestPtr& put : source.manifests) publications_.insert(put->publication());
  const wire::LeaseKeysT request{
      .lease = id_, .publications = {publications_.begin(), publications_.end()}, .volume = volume};
  return {peer_, wire::Verb::LeaseKeys, net::encode(request)};
}

void Lease::accept(const net::Reply& reply) {
  const std::string& address = peer_->address().address;
  // Another call has hung up because another volume has the address.
  if (reply.error && reply.error->code() == ErrorCode::Cancelled) {
    fail(ErrorCode::PeerLost, "lost the volume at {}", address);
  }
  const auto state = net::decode<wire::LeaseStateT>(reply.body());
  if (state.wrong_volume) {
    peer_->close();
    fail(ErrorCode::PeerLost, "the volume at {} has gone, and another has its address", address);
  }
  state_ = state;
  word_read_.reset();
}

datapath::PeerBatch& Lease::generation_read() {
  if (!word_read_) {
    word_ = data_path_.scratch().allocate(datapath::kGenerationBytes);
    const datapath::ReadItem item{state_.word_region,
                                  word_.region,
                                  {state_.word_offset, word_.offset, datapath::kGenerationBytes}};
    word_read_ = std::make_unique<datapath::PeerBatch>(data_path_, peer_->address(),
                                                       std::vector{item}, Method::Direct);
  }
  return *word_read_;
}

void Lease::check_generation() const {
  if (std::memcmp(word_.data(), &state_.generation, datapath::kGenerationBytes) == 0) return;
  fail(ErrorCode::VersionRevoked,
       "the volume at {} took this version back before the read had finished; read again, or "
       "give the volume more patience",
       peer_->address().address);
}

LeaseSet::~LeaseSet() {
  if (waited_ > Clock::duration::zero()) context_.lease_wait.observe(waited_);
}

Lease& LeaseSet::at(const PlanSource& source) {
  return leases_.try_emplace(source.id(), context_.data_path, source).first->second;
}

/// An owner checks its memory before it grants a lease, and would have to start that again.
Clock::time_point LeaseSet::may_work_until(Seconds answer_limit) const {
  return Clock::now() +
         checked_duration(std::max(context_.failover_after - answer_limit, Seconds{}), "a limit");
}

std::optional<datapath::SourceFailure> LeaseSet::connect(ReadPlan& plan, Seconds answer_limit,
                                                         const Deadline& deadline) {
  std::optional<datapath::SourceFailure> silence;
  std::vector<datapath::PeerBatch*> batches;
  datapath::Requests requests(context_.data_path);
  for (std::size_t number = 0; number < plan.sources().size(); ++number) {
    const PlanSource& source = plan.sources()[number];
    const ManifestPtr& manifest = source.manifests.front();
    if (context_.places.known_buffers(*manifest) > 0) continue;
    auto request = PlaceCache::request(context_.data_path.peer(source.owner), *manifest);
    request.may_work_until = may_work_until(answer_limit);
    request.on_silence = [&](const datapath::SourceFailure& found) {
      silence = found;
      return false;
    };
    request.on_reply = [&, number](const net::Reply& reply) {
      if (reply.error || !context_.places.accept(manifest, reply)) return;
      for (std::uint32_t buffer = 0; buffer < context_.places.known_buffers(*manifest); ++buffer) {
        batches.push_back(&plan.batch(number, buffer));
      }
    };
    requests.send(std::move(request));
  }
  requests.wait(answer_limit, deadline);
  const Hold until_rested = on_release([&] {
    for (datapath::PeerBatch* batch : batches) batch->rest();
  });
  for (const std::exception_ptr& failure :
       datapath::bind_side_by_side(batches, context_.failover_after, deadline)) {
    try {
      if (failure) std::rethrow_exception(failure);
    } catch (const Error& error) {
      if (error.code() == ErrorCode::Cancelled) throw;
    }
  }
  return silence;
}

std::optional<datapath::SourceFailure> LeaseSet::ask(const ReadPlan& plan,
                                                     std::uint64_t min_version,
                                                     Seconds answer_limit,
                                                     const Deadline& deadline) {
  const Hold timing = stopwatch(waited_);
  // The leases that the plan still needs are kept, so that asking again leaves no gap.
  std::map<SourceId, Lease> earlier = std::exchange(leases_, {});
  const std::size_t lost_before = lost_.size();
  std::optional<Error> failure;
  std::optional<datapath::SourceFailure> silence;
  datapath::Requests requests(context_.data_path);
  for (const PlanSource& source : plan.sources()) {
    auto kept = earlier.extract(source.id());
    if (kept && !kept.mapped().peer_->lost()) leases_.insert(std::move(kept));
    Lease& lease = at(source);
    lease.publications_.clear();
    auto request = lease.request(source, min_version, silence_limit_);
    request.reconnect = [&] { return lease.peer_ = context_.data_path.peer(source.owner); };
    request.may_work_until = may_work_until(answer_limit);
    request.on_silence = [&](const datapath::SourceFailure& found) {
      silence = found;
      return false;
    };
    request.on_reply = [&](const net::Reply& reply) {
      try {
        lease.accept(reply);
      } catch (const Error& error) {
        if (!failure) failure = error;
        if (!lease.peer_->lost()) return;
        context_.data_path.health().mark_failed(source.owner.id);
        lost_.insert(source.owner.id);
      }
    };
    requests.send(std::move(request));
  }
  earlier.clear();

  requests.wait(answer_limit, deadline);
  if (!failure) return silence;
  if (failure->code() != ErrorCode::PeerLost || lost_.size() == lost_before) throw Error(*failure);
  return datapath::SourceFailure{*failure};
}

std::uint64_t LeaseSet::highest_version() const {
  std::uint64_t highest = 0;
  for (const auto& [source, lease] : leases_) highest = std::max(highest, lease.state_.version);
  return highest;
}

void LeaseSet::reserve_puts() {
  for (const auto& [source, lease] : leases_) {
    if (!lease.state_.granted) continue;
    lease.peer_->notify(wire::Verb::LeaseKeys, net::encode(wire::LeaseKeysT{.lease = lease.id_}));
  }
}

void LeaseSet::await_version(std::uint64_t version, const Deadline& deadline) {
  const Hold timing = stopwatch(waited_);
  const auto replies = std::make_shared<Mailbox<net::Reply>>();
  std::size_t waiting = 0;
  for (const auto& [source, lease] : leases_) {
    if (lease.state_.granted) continue;
    const wire::LeaseShareT request{.lease = lease.id_,
                                    .member = lease.member_,
                                    .min_version = version,
                                    .wait = true,
                                    .silence_limit_ms = whole_milliseconds(silence_limit_),
                                    .copies_only = lease.copies_only_};
    lease.peer_->call(wire::Verb::LeaseShare, net::encode(request),
                      [replies](net::Reply reply) { replies->push(std::move(reply)); });
    ++waiting;
  }
  for (; waiting > 0; --waiting) {
    const auto reply = replies->try_pop(deadline);
    if (!reply || reply->error) return;
    const auto state = net::decode<wire::LeaseStateT>(reply->body());
    if (!state.granted || state.version != version) return;
  }
}

void LeaseSet::begin_read() {
  if (std::exchange(silence_limit_, {}) == Seconds{}) return;
  for (const auto& [source, lease] : leases_) {
    lease.peer_->notify(wire::Verb::BeginRead, net::encode(wire::ReleaseT{.leases = {lease.id_}}));
  }
}

bool LeaseSet::holds(SourceId source) const {
  const auto lease = leases_.find(source);
  return lease != leases_.end() && lease->second.state_.granted;
}

bool LeaseSet::has_delta_from(std::uint64_t base) const {
  return std::ranges::any_of(
      leases_, [&](const auto& entry) { return entry.second.versions_since(base).has_value(); });
}

bool LeaseSet::holds_none() const {
  return std::ranges::none_of(leases_,
                              [](const auto& entry) { return entry.second.state_.granted; });
}

bool LeaseSet::granted() const {
  return std::ranges::all_of(leases_,
                             [](const auto& entry) { return entry.second.state_.granted; });
}

}  // namespace shardwire::engine
