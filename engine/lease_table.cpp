#include "engine/lease_table.hpp"

#include <algorithm>
#include <utility>

#include "core/log.hpp"
#include "endpoint/generation.hpp"

namespace shardwire::engine {
namespace {

/// How long a refused reader has to look its keys up again, during which no version escapes it.
constexpr std::chrono::seconds kRetryWindow{1};

[[noreturn]] void refuse_digest() {
  fail(ErrorCode::VersionRevoked, "it took this version back before it could be verified");
}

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

LeaseTable::LeaseTable(endpoint::Endpoint& endpoint)
    : transports_(endpoint.transports()),
      words_{endpoint::allocate_region(transports_, kMaxLeases * endpoint::kGenerationBytes,
                                       endpoint::Access::Published)},
      reactor_(endpoint.network().reactor) {}

std::shared_ptr<LeaseTable::Publication> LeaseTable::make_publication(
    Publication publication) const {
  return {new Publication(std::move(publication)), [transports = transports_](Publication* ended) {
            transports->dispose(std::shared_ptr<Publication>(ended));
          }};
}

void LeaseTable::offer(std::uint64_t publication, Hold memory, std::shared_ptr<Seals> seals) {
  const std::lock_guard lock(mutex_);
  offered_[publication] =
      make_publication({.id = publication, .memory = std::move(memory), .seals = std::move(seals)});
}

void LeaseTable::open_member(std::uint64_t member) {
  const std::lock_guard lock(mutex_);
  members_.try_emplace(member);
}

void LeaseTable::offer(std::uint64_t publication, const ShareVersion& version, Hold memory,
                       std::shared_ptr<Seals> seals) {
  const auto offer = make_publication({.id = publication,
                                       .memory = std::move(memory),
                                       .seals = std::move(seals),
                                       .share = version});
  const std::lock_guard lock(mutex_);
  offered_[publication] = offer;
  MemberState& member = members_.at(version.member);
  member.offered[version.version] = offer;
  member.next_version = std::max(version.version, version.version + 1);
  for (auto& [key, lease] : leases_) {
    if (lease.member != version.member || lease.word || lease.min_version > version.version)
      continue;
    grant(lease, {offer});
    if (lease.waiting) reply(lease, *std::exchange(lease.waiting, {}));
  }
}

void LeaseTable::advance(std::uint64_t publication, std::size_t entries_arrived) {
  const std::lock_guard lock(mutex_);
  const auto offer = offered_.find(publication);
  if (offer == offered_.end()) return;
  offer->second->share.entries_arrived = entries_arrived;
  for (auto& [key, lease] : leases_) {
    if (!lease.waiting || !lease.word || lease.held.front() != offer->second) continue;
    reply(lease, *std::exchange(lease.waiting, {}));
  }
}

void LeaseTable::close_member(std::uint64_t member) {
  const std::lock_guard lock(mutex_);
  members_.erase(member);
  for (auto& [key, lease] : leases_) {
    if (lease.member != member || !lease.waiting) continue;
    std::exchange(lease.waiting, {})->fail({ErrorCode::PeerLost, "it has closed the share"});
  }
}

void LeaseTable::withdraw(std::span<const std::uint64_t> publications, Withdrawal withdrawal) {
  const auto retirement = std::make_shared<Retirement>();
  retirement->until_released = std::move(withdrawal.until_released);
  Publications withdrawn;
  const std::lock_guard lock(mutex_);
  for (const std::uint64_t id : publications) {
    auto entry = offered_.extract(id);
    if (!entry) continue;
    Publication& publication = *withdrawn.emplace_back(std::move(entry.mapped()));
    publication.retirement = retirement;
    if (const auto member = members_.find(publication.share.member); member != members_.end()) {
      member->second.offered.erase(publication.share.version);
    }
  }
  if (leases_.empty()) return;
  const auto now = Clock::now();
  for (auto& [key, lease] : leases_) {
    if (!withdrawal.superseded || lease.word || lease.keeps_superseded_until < now) continue;
    lease.held.insert(lease.held.end(), withdrawn.begin(), withdrawn.end());
  }
  retirement->patience = std::make_unique<net::Timer>(
      *reactor_, withdrawal.patience,
      [table = weak_from_this(), retiring = std::weak_ptr(retirement)] {
        const auto self = table.lock();
        const auto overdue = retiring.lock();
        if (self && overdue) self->revoke(overdue.get());
      });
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

LeaseTable::Lease& LeaseTable::lease_for(Reader reader, std::uint64_t id) {
  if (std::ssize(leases_) >= kMaxLeases && !leases_.contains({reader, id})) {
    fail(ErrorCode::LimitExceeded, "it serves at most {} reads at once", kMaxLeases);
  }
  return leases_[{reader, id}];
}

void LeaseTable::grant(Lease& lease, Publications publications) {
  if (free_words_.empty()) free_words_.push_back(words_used_++ * endpoint::kGenerationBytes);
  lease.word = free_words_.back();
  free_words_.pop_back();
  lease.generation = ++last_generation_;
  lease.held = std::move(publications);
  lease.lasting = std::make_shared<char>();
  endpoint::set_generation(words_.data() + *lease.word, lease.generation);
}

void LeaseTable::end(Lease& lease, Publications& dropped) {
  if (const auto word = std::exchange(lease.word, {})) {
    endpoint::set_generation(words_.data() + *word, 0);
    free_words_.push_back(*word);
  }
  lease.lasting.reset();
  move_to(dropped, lease.held);
  if (lease.waiting) std::exchange(lease.waiting, {})->send({net::encode(wire::LeaseStateT{})});
}

void LeaseTable::reply(const Lease& lease, const net::Responder& responder) const {
  wire::LeaseStateT state{.granted = lease.word.has_value(), .version = lease.min_version};
  if (lease.word) {
    const ShareVersion share = lease.held.empty() ? ShareVersion{} : lease.held.front()->share;
    state.version = share.version;
    state.manifest = share.manifest;
    state.buffer = share.buffer;
    state.arriving = share.entries_arrived.has_value();
    state.entries = share.entries_arrived.value_or(0);
    state.word_region = words_.region->id();
    state.word_offset = words_.offset + *lease.word;
    state.generation = lease.generation;
  }
  responder.send({net::encode(state)});
}

void LeaseTable::reply_on_arrival(Lease& lease, std::size_t entries,
                                  const net::Responder& responder) const {
  if (lease.waiting) reply(lease, *std::exchange(lease.waiting, {}));
  if (lease.word && lease.held.front()->share.entries_arrived.value_or(entries) < entries) {
    lease.waiting = responder;
  } else {
    reply(lease, responder);
  }
}

void LeaseTable::lease_keys(Reader reader, const wire::LeaseKeysT& request,
                            const net::Responder& responder) {
  Publications dropped;
  const std::lock_guard lock(mutex_);
  Lease& lease = lease_for(reader, request.lease);
  end(lease, dropped);
  lease.member = 0;
  std::ranges::sort(dropped, {}, &Publication::id);
  Publications wanted;
  for (const std::uint64_t id : request.publications) {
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
  reply(lease, responder);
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
  Lease& lease = lease_for(reader, request.lease);
  const bool suffices = lease.word && lease.member == request.member &&
                        lease.held.front()->share.version >= request.min_version;
  if (!suffices) {
    end(lease, dropped);
    lease.member = request.member;
    lease.min_version = std::max(request.min_version, member->second.next_version);
    // The lowest that will do is the one that the other ranks most likely have too.
    const auto offer = member->second.offered.lower_bound(request.min_version);
    if (offer != member->second.offered.end()) grant(lease, {offer->second});
  }
  if (request.wait && !lease.word && lease.min_version == request.min_version) {
    lease.waiting = responder;
  } else {
    reply_on_arrival(lease, request.entries, responder);
  }
}

void LeaseTable::digest(Reader reader, wire::DigestRequestT request,
                        const net::Responder& responder) {
  std::unique_lock lock(mutex_);
  const auto lease = leases_.find({reader, request.lease});
  if (lease == leases_.end() || !lease->second.word) refuse_digest();
  std::vector<std::weak_ptr<Publication>> leased(lease->second.held.begin(),
                                                 lease->second.held.end());
  const std::weak_ptr<void> lasting = lease->second.lasting;
  lock.unlock();
  reactor_->post_blocking([leased = std::move(leased), lasting, responder,
                           asked = std::make_shared<wire::DigestRequestT>(std::move(request))] {
    const auto check_lease = [&] {
      if (lasting.expired()) refuse_digest();
    };
    try {
      // These keep the owner from changing the memory, past its patience for one more pass.
      Publications held(leased.size());
      std::ranges::transform(leased, held.begin(), [](const auto& each) { return each.lock(); });
      check_lease();
      std::vector<Seals*> seals(held.size());
      std::ranges::transform(held, seals.begin(),
                             [](const auto& each) { return each->seals.get(); });
      responder.send({net::encode(answer(*asked, seals, check_lease))});
    } catch (...) {
      responder.fail(current_error());
    }
  });
}

void LeaseTable::release(Reader reader, std::span<const std::uint64_t> leases) {
  Publications dropped;
  const std::lock_guard lock(mutex_);
  for (const std::uint64_t id : leases) {
    if (auto entry = leases_.extract({reader, id})) end(entry.mapped(), dropped);
  }
}

void LeaseTable::forget(Reader reader) {
  Publications dropped;
  const std::lock_guard lock(mutex_);
  auto entry = leases_.lower_bound({reader, 0});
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
