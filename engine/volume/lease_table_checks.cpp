// LeaseTable: the replies that read published memory, and so are made on another thread.
#include <algorithm>
#include <utility>

#include "engine/volume/lease_table.hpp"

namespace shardwire::engine {
namespace {

[[noreturn]] void refuse_revoked() {
  fail(ErrorCode::VersionRevoked, "it took this version back before it could be checked");
}

}  // namespace

void LeaseTable::reply_if_unchanged(const LeaseRecord& lease,
                                    const net::Responder& responder) const {
  const wire::LeaseStateT state = state_of(lease);
  if (!state.can_change) {
    responder.send({net::encode(state)});
    return;
  }
  answer_later(lease.held, lease.lasting, responder,
               [state](const Publications& held, const auto&) {
                 // With none, the lease has ended meanwhile.
                 for (const auto& publication : held) publication->guard->check();
                 return net::encode(held.empty() ? wire::LeaseStateT{} : state);
               });
}

void LeaseTable::answer_later(const Publications& publications, const std::weak_ptr<void>& lasting,
                              const net::Responder& responder, Work work) const {
  std::vector<std::weak_ptr<Publication>> queued(publications.begin(), publications.end());
  reactor_->post_blocking([queued = std::move(queued), lasting, responder, work = std::move(work)] {
    try {
      // These keep the owner from changing the memory, past its patience for one more pass.
      Publications held(queued.size());
      std::ranges::transform(queued, held.begin(), [](const auto& each) { return each.lock(); });
      if (lasting.expired() || std::ranges::count(held, nullptr) > 0) held.clear();
      Bytes reply = work(held, [&] {
        if (lasting.expired()) refuse_revoked();
      });
      held.clear();
      responder.send({std::move(reply)});
    } catch (...) {
      responder.fail(current_error());
    }
  });
}

const LeaseTable::LeaseRecord& LeaseTable::granted(Reader reader, LeaseId id) const {
  const auto lease = leases_.find({reader, id});
  if (lease == leases_.end() || !lease->second.word) refuse_revoked();
  return lease->second;
}

void LeaseTable::digest(Reader reader, wire::DigestRequestT request,
                        const net::Responder& responder) {
  const std::lock_guard lock(mutex_);
  const LeaseRecord& lease = granted(reader, request.lease);
  answer_later(lease.held, lease.lasting, responder,
               [asked = std::make_shared<wire::DigestRequestT>(std::move(request))](
                   const Publications& held, const std::function<void()>& check_lease) {
                 check_lease();
                 std::vector<PublicationDigests*> digests(held.size());
                 std::ranges::transform(held, digests.begin(),
                                        [](const auto& each) { return &each->guard->digests(); });
                 return net::encode(answer(*asked, digests, check_lease));
               });
}

void LeaseTable::confirm(Reader reader, const wire::ConfirmT& request,
                         const net::Responder& responder) {
  const std::lock_guard lock(mutex_);
  const LeaseRecord& lease = granted(reader, request.lease);
  answer_later(lease.held, lease.lasting, responder,
               [request](const Publications& held, const std::function<void()>& check_lease) {
                 check_lease();
                 for (const auto& each : held)
                   each->guard->check(request.first_entry, request.end_entry);
                 return Bytes{};
               });
}

void LeaseTable::fingerprint(wire::FingerprintRequestT request, const net::Responder& responder) {
  const std::lock_guard lock(mutex_);
  const auto member = members_.find(request.member);
  if (request.member != MemberId::None && member == members_.end()) {
    fail(ErrorCode::PeerLost, "it has closed the share");
  }
  KnownFingerprints known;
  Publications offered;
  for (const auto& part : request.parts) {
    if (!known.try_emplace(part->manifest).second) continue;
    if (request.member == MemberId::None) {
      if (const auto put = offered_.find(PublicationId(part->manifest)); put != offered_.end())
        offered.push_back(put->second);
      continue;
    }
    const MemberState& state = member->second;
    if (const auto kept = state.recent.find({request.version, part->manifest});
        kept != state.recent.end())
      known[part->manifest].values = kept->second;
    if (const auto offer = state.offered.find(request.version); offer != state.offered.end()) {
      offered.push_back(offer->second);
    } else if (state.copies && state.copies->share.version == request.version) {
      offered.push_back(state.copies);
    }
  }
  answer_later(offered, words_.region, responder,
               [known, asked = std::make_shared<wire::FingerprintRequestT>(std::move(request))](
                   const Publications& held, const auto&) mutable {
                 for (const auto& each : held) {
                   KnownVersion& version = known[each->guard->digests().manifest().id];
                   version.guard = each->guard.get();
                   version.copies_only = each->share.copies_only;
                 }
                 return net::encode(answer(*asked, known));
               });
}

}  // namespace shardwire::engine
