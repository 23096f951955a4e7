#include "engine/volume/lease_table.hpp"

#include <algorithm>
#include <utility>

#include "core/log.hpp"
#include "datapath/memory/generation.hpp"

namespace shardwire::engine {
namespace {

/// How long a refused reader has to look its keys up again, during which no version escapes it.
constexpr std::chrono::seconds kRetryWindow{1};

constexpr std::size_t kRecentVersions = 2;

template <class Items>
void move_to(Items& to, Items& from) {
  std::ranges::move(from, std::back_inserter(to));
  from.clear();
}

}  // namespace

struct LeaseTable::Retirement {
  Hold until_released;
  std::unique_ptr<net::Timer> patience;
};

LeaseTable::LeaseTable(datapath::DataPath& data_path)
    : transports_(data_path.transports()),
      words_{datapath::allocate_region(transports_, kMaxLeases * datapath::kGenerationBytes,
                                       datapath::Access::Published)},
      reactor_(data_path.network().reactor) {}

std::shared_ptr<LeaseTable::Publication> LeaseTable::make_publication(
    Publication publication) const {
  return {new Publication(std::move(publication)), [transports = transports_](Publication* ended) {
            transports->dispose(std::shared_ptr<Publication>(ended));
          }};
}

void LeaseTable::offer(PublicationId publication, Hold memory, std::shared_ptr<WriteGuard> guard) {
  const std::lock_guard lock(mutex_);
  offered_[publication] =
      make_publication({.id = publication, .memory = std::move(memory), .guard = std::move(guard)});
}

void LeaseTable::describe(ManifestId manifest, std::weak_ptr<const Bytes> places) {
  const std::lock_guard lock(mutex_);
  std::erase_if(places_, [](const auto& entry) { return entry.second.expired(); });
  places_[manifest] = std::move(places);
}

wire::PlacesT LeaseTable::places(ManifestId manifest) const {
  std::unique_lock lock(mutex_);
  const auto entry = places_.find(manifest);
  const auto places = entry != places_.end() ? entry->second.lock() : nullptr;
  lock.unlock();
  return places ? wire::PlacesT{.known = true, .places = *places} : wire::PlacesT{};
}

void LeaseTable::open_member(MemberId member) {
  const std::lock_guard lock(mutex_);
  members_.try_emplace(member);
}

void LeaseTable::offer(PublicationId publication, const ShareVersion& version, Hold memory,
                       std::shared_ptr<WriteGuard> guard) {
  const Fingerprints fingerprints = version.entries_arrived ? nullptr : guard->fingerprints();
  const auto offer = make_publication({.id = publication,
                                       .memory = std::move(memory),
                                       .guard = std::move(guard),
                                       .share = version});
  const std::lock_guard lock(mutex_);
  offered_[publication] = offer;
  MemberState& member = members_.at(version.member);
  (version.copies_only ? member.copies : member.offered[version.version]) = offer;
  if (fingerprints) member.recent[{version.version, version.manifest}] = fingerprints;
  if (member.recent.size() > kRecentVersions) member.recent.erase(member.recent.begin());
  // The offer of all entries is still to come.
  if (!version.copies_only) member.next_version = std::max(version.version, version.version + 1);
  for (auto& [key, lease] : leases_) {
    if (lease.word || !serves(*offer, lease)) continue;
    grant(lease, {offer});
    if (lease.waiting) reply(lease, *std::exchange(lease.waiting, {}));
  }
}

void LeaseTable::advance(PublicationId publication, std::size_t entries_arrived) {
  const std::lock_guard lock(mutex_);
  const auto offer = offered_.find(publication);
  if (offer == offered_.end()) return;
  offer->second->share.entries_arrived = entries_arrived;
  for (auto& [key, lease] : leases_) {
    if (!lease.waiting || !lease.word || lease.held.front() != offer->second) continue;
    reply(lease, *std::exchange(lease.waiting, {}));
  }
}

void LeaseTable::close_member(MemberId member) {
  const std::lock_guard lock(mutex_);
  members_.erase(member);
  for (auto& [key, lease] : leases_) {
    if (lease.member != member || !lease.waiting) continue;
    std::exchange(lease.waiting, {})->fail({ErrorCode::PeerLost, "it has closed the share"});
  }
}

void LeaseTable::withdraw(std::span<const PublicationId> publications, Withdrawal withdrawal) {
  const auto retirement = std::make_shared<Retirement>();
  retirement->until_released = std::move(withdrawal.until_released);
  Publications withdrawn;
  const std::lock_guard lock(mutex_);
  for (const PublicationId id : publications) {
    auto entry = offered_.extract(id);
    if (!entry) continue;
    Publication& publication = *withdrawn.emplace_back(std::move(entry.mapped()));
    publication.retirement = retirement;
    if (const auto member = members_.find(publication.share.member); member != members_.end()) {
      if (publication.share.copies_only) {
        member->second.copies.reset();
      } else {
        member->second.offered.erase(publication.share.version);
      }
    }
  }
  if (leases_.empty()) return;
  const auto now = Clock::now();
  for (auto& [key, lease] : leases_) {
    if (lease.word && lease.held.front()->retirement) ping(key, lease);
    if (!withdrawal.superseded || lease.word || lease.keeps_superseded_until < now) continue;
    lease.held.insert(lease.held.end(), withdrawn.begin(), withdrawn.end());
  }
  if (withdrawal.patience) start_patience(retirement, *withdrawal.patience);
}

void LeaseTable::revoke_after(PublicationId publication, Clock::duration patience) {
  const std::lock_guard lock(mutex_);
  for (const auto& [key, lease] : leases_) {
    const auto held = std::ranges::find(lease.held, publication, &Publication::id);
    if (held == lease.held.end() || !(*held)->retirement) continue;
    start_patience((*held)->retirement, patience);
    return;
  }
}

void LeaseTable::start_patience(const std::shared_ptr<Retirement>& retirement,
                                Clock::duration patience) {
  retirement->patience = std::make_unique<net::Timer>(
      *reactor_, patience, [table = weak_from_this(), retiring = std::weak_ptr(retirement)] {
        const auto self = table.lock();
        const auto overdue = retiring.lock();
        if (self && overdue) self->revoke(overdue.get());
      });
}

/// Every half of the limit, for as long as the reader of a withdrawn version is only waiting.
void LeaseTable::ping(const LeaseKey& key, LeaseRecord& lease) {
  const auto known = connections_.find(key.first);
  lease.ping_timer.reset();
  if (lease.silence_limit == Clock::duration{} || known == connections_.end()) return;
  const auto answered = std::make_shared<std::atomic<bool>>(false);
  // From the reactor, since a connection that fails calls back into this table.
  reactor_->post([weak = known->second, answered] {
    const auto connection = weak.lock();
    if (connection)
      connection->call(wire::Verb::Ping, {}, [answered](const auto&) { *answered = true; });
  });
  const auto judge = [table = weak_from_this(), key, generation = lease.generation, answered] {
    const auto self = table.lock();
    if (!self) return;
    Publications dropped;
    const std::lock_guard lock(self->mutex_);
    const auto entry = self->leases_.find(key);
    if (entry == self->leases_.end() || !entry->second.word ||
        entry->second.generation != generation)
      return;
    if (*answered || entry->second.silence_limit == Clock::duration{}) {
      self->ping(key, entry->second);
      return;
    }
    self->end(entry->second, dropped);
    self->leases_.erase(entry);
    ++self->revoked_;
  };
  lease.ping_timer = std::make_unique<net::Timer>(*reactor_, lease.silence_limit / 2, judge);
}

void LeaseTable::revoke(const Retirement* retirement) {
  const auto overdue = [&](const auto& held) { return held->retirement.get() == retirement; };
  Publications dropped;
  std::unique_lock lock(mutex_);
  std::size_t count = 0;
  for (auto entry = leases_.begin(); entry != leases_.end();) {
    if (std::ranges::none_of(entry->second.held, overdue)) {
      ++entry;
      continue;
    }
    end(entry->second, dropped);
    entry = leases_.erase(entry);
    ++count;
  }
  revoked_ += count;
  lock.unlock();
  if (count > 0) {
    log(LogLevel::Warning, fmt::format("revoked {} lease(s) that outlasted the patience", count));
  }
}

void LeaseTable::close() {
  Publications dropped;
  const std::lock_guard lock(mutex_);
  for (auto& [key, lease] : std::exchange(leases_, {})) end(lease, dropped);
  for (auto& [id, publication] : std::exchange(offered_, {})) dropped.push_back(publication);
  members_.clear();
}

bool LeaseTable::serves(const Publication& offer, const LeaseRecord& reservation) {
  const ShareVersion& share = offer.share;
  return share.member == reservation.member && share.version >= reservation.min_version &&
         (reservation.copies_only || !share.copies_only);
}

LeaseTable::LeaseRecord& LeaseTable::lease_for(Reader reader, LeaseId id) {
  if (std::ssize(leases_) >= kMaxLeases && !leases_.contains({reader, id})) {
    fail(ErrorCode::LimitExceeded, "it serves at most {} reads at once", kMaxLeases);
  }
  return leases_[{reader, id}];
}

void LeaseTable::grant(LeaseRecord& lease, Publications publications) {
  if (free_words_.empty()) free_words_.push_back(words_used_++ * datapath::kGenerationBytes);
  lease.word = free_words_.back();
  free_words_.pop_back();
  lease.generation = ++last_generation_;
  lease.held = std::move(publications);
  lease.lasting = std::make_shared<char>();
  datapath::set_generation(words_.data() + *lease.word, lease.generation);
}

void LeaseTable::end(LeaseRecord& lease, Publications& dropped) {
  if (const auto word = std::exchange(lease.word, {})) {
    datapath::set_generation(words_.data() + *word, 0);
    free_words_.push_back(*word);
  }
  lease.lasting.reset();
  lease.ping_timer.reset();
  move_to(dropped, lease.held);
  if (lease.waiting) std::exchange(lease.waiting, {})->send({net::encode(wire::LeaseStateT{})});
}

wire::LeaseStateT LeaseTable::state_of(const LeaseRecord& lease) const {
  wire::LeaseStateT state{.granted = lease.word.has_value(), .version = lease.min_version};
  if (lease.word) {
    const ShareVersion share = lease.held.empty() ? ShareVersion{} : lease.held.front()->share;
    state.version = share.version;
    state.manifest = share.manifest;
    state.buffer = share.buffer;
    state.arriving = share.entries_arrived.has_value();
    state.entries = share.entries_arrived.value_or(0);
    if (share.changes) {
      state.changes = share.changes->id();
      state.bases = share.changes->bases();
    }
    state.word_region = words_.region->id();
    state.word_offset = words_.offset + *lease.word;
    state.generation = lease.generation;
    state.copies_only = share.copies_only;
    state.can_change = !share.copies_only && std::ranges::any_of(lease.held, [](const auto& held) {
      return held->guard->can_change();
    });
  }
  return state;
}

void LeaseTable::reply(const LeaseRecord& lease, const net::Responder& responder) const {
  responder.send({net::encode(state_of(lease))});
}

void LeaseTable::reply_on_arrival(LeaseRecord& lease, std::size_t entries,
                                  const net::Responder& responder) const {
  if (lease.waiting) reply(lease, *std::exchange(lease.waiting, {}));
  if (lease.word && lease.held.front()->share.entries_arrived.value_or(entries) < entries) {
    lease.waiting = responder;
  } else if (entries == 0) {
    reply_if_unchanged(lease, responder);
  } else {
    reply(lease, responder);
  }
}

void LeaseTable::meet(Reader reader, std::weak_ptr<net::Connection> connection) {
  const std::lock_guard lock(mutex_);
  connections_[reader] = std::move(connection);
}

void LeaseTable::lease_keys(Reader reader, const wire::LeaseKeysT& request,
                            const net::Responder& responder) {
  Publications dropped;
  const std::lock_guard lock(mutex_);
  LeaseRecord& lease = lease_for(reader, request.lease);
  end(lease, dropped);
  lease.member = MemberId::None;
  std::ranges::sort(dropped, {}, &Publication::id);
  Publications wanted;
  for (const PublicationId id : request.publications) {
    const auto kept = std::ranges::lower_bound(dropped, id, {}, &Publication::id);
    if (const auto offer = offered_.find(id); offer != offered_.end()) {
      wanted.push_back(offer->second);
    } else if (kept != dropped.end() && (*kept)->id == id) {
      wanted.push_back(*kept);
    }
  }
  if (!wanted.empty() && wanted.size() == request.publications.size()) {
    grant(lease, std::move(wanted));
  } else {
    lease.keeps_superseded_until = Clock::now() + kRetryWindow;
  }
  reply_if_unchanged(lease, responder);
}

void LeaseTable::lease_share(Reader reader, const wire::LeaseShareT& request,
                             const net::Responder& responder) {
  Publications dropped;
  const std::lock_guard lock(mutex_);
  const auto member = members_.find(request.member);
  if (member == members_.end()) {
    // A worker that has retracted its version waits for those who were reading it.
    const auto held = leases_.find({reader, request.lease});
    if (held == leases_.end() || !held->second.word ||
        held->second.held.front()->share.entries_arrived.value_or(0) <
            std::max<std::size_t>(request.entries, 1)) {
      fail(ErrorCode::PeerLost, "it has closed the share");
    }
    reply(held->second, responder);
    return;
  }
  LeaseRecord& lease = lease_for(reader, request.lease);
  lease.member = request.member;
  lease.min_version = request.min_version;
  lease.copies_only = request.copies_only;
  if (!lease.word || !serves(*lease.held.front(), lease)) {
    end(lease, dropped);
    const MemberState& state = member->second;
    // The lowest that will do is the one that the other ranks most likely have too.
    const auto offer = state.offered.lower_bound(request.min_version);
    if (state.copies && serves(*state.copies, lease)) {
      grant(lease, {state.copies});
    } else if (offer != state.offered.end()) {
      grant(lease, {offer->second});
    }
    lease.min_version = std::max(request.min_version, state.next_version);
  }
  lease.silence_limit = checked_duration(
      std::chrono::duration<double, std::milli>(request.silence_limit_ms), "a silence limit");
  if (lease.word && lease.held.front()->retirement && !lease.ping_timer)
    ping({reader, request.lease}, lease);
  if (request.wait && !lease.word && lease.min_version == request.min_version) {
    lease.waiting = responder;
  } else {
    reply_on_arrival(lease, request.entries, responder);
  }
}

void LeaseTable::begin_read(Reader reader, std::span<const LeaseId> leases) {
  const std::lock_guard lock(mutex_);
  for (const LeaseId id : leases) {
    if (const auto lease = leases_.find({reader, id}); lease != leases_.end())
      lease->second.silence_limit = {};
  }
}

void LeaseTable::release(Reader reader, std::span<const LeaseId> leases) {
  Publications dropped;
  const std::lock_guard lock(mutex_);
  for (const LeaseId id : leases) {
    if (auto entry = leases_.extract({reader, id})) end(entry.mapped(), dropped);
  }
}

void LeaseTable::forget(Reader reader) {
  Publications dropped;
  const std::lock_guard lock(mutex_);
  connections_.erase(reader);
  auto entry = leases_.lower_bound({reader, LeaseId::None});
  for (; entry != leases_.end() && entry->first.first == reader; entry = leases_.erase(entry)) {
    end(entry->second, dropped);
  }
}

void LeaseTable::read_out(MetricList& list) const {
  const std::lock_guard lock(mutex_);
  list.gauge("leases", "Leases and reservations that readers hold.", leases_.size());
  list.counter("leases_granted", "Leases that were granted.", last_generation_);
  list.counter("leases_revoked", "Leases that outlasted the patience.", revoked_);
  list.gauge("publications", "Shards that were put, and versions of shares, on offer.",
             offered_.size());
}

}  // namespace shardwire::engine
