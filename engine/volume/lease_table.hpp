#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "datapath/delta/changes.hpp"
#include "datapath/peers/data_path.hpp"
#include "engine/memory/write_guard.hpp"
#include "net/rpc/connection.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::engine {

/// One version of one rank of a share.
struct ShareVersion {
  MemberId member{};
  std::uint64_t version = 0;
  ManifestId manifest{};
  std::uint32_t buffer = 0;
  /// For a worker that serves while it receives: only so many of the manifest's may be read yet.
  std::optional<std::size_t> entries_arrived;
  std::shared_ptr<const datapath::Changes> changes;  ///< If the owner keeps track of them.
  /// A second offer of the version, of the entries that outlast a retract. It is made first.
  bool copies_only = false;
};

/// Which publications a volume offers, and which readers hold them.
///
/// Each lease has a word in published memory that holds its generation until the lease ends. A
/// reader that finds it unchanged after its data has landed knows that nothing was overwritten,
/// however long it took and however many publications it read.
class LeaseTable : public std::enable_shared_from_this<LeaseTable>, Immovable {
 public:
  using Reader = const net::Session*;

  explicit LeaseTable(datapath::DataPath& data_path);
  static constexpr std::int64_t kMaxLeases = 16384;

  // For the owner.

  /// Offers a put. `memory` is held until the publication is withdrawn and has no readers.
  void offer(PublicationId publication, Hold memory, std::shared_ptr<WriteGuard> guard);
  /// Tells readers where the entries of a manifest lie, for as long as `places` lives.
  void describe(ManifestId manifest, std::weak_ptr<const Bytes> places);
  void open_member(MemberId member);
  /// Offers a version of a share, and turns the reservations that it meets into leases.
  void offer(PublicationId publication, const ShareVersion& version, Hold memory,
             std::shared_ptr<WriteGuard> guard);
  /// Raises `entries_arrived`, and answers all who wait for entries: it is a sign of life too.
  void advance(PublicationId publication, std::size_t entries_arrived);
  void close_member(MemberId member);

  struct Withdrawal {
    /// After this, the leases that remain are revoked. With none, only `revoke_after` does that.
    std::optional<Clock::duration> patience = Clock::duration{};
    /// A newer version replaces these, so a reader that has just been refused may still have them.
    bool superseded = false;
    Hold until_released;  ///< Let go after the memory is.
  };
  void withdraw(std::span<const PublicationId> publications, Withdrawal withdrawal);
  /// Sets the patience of a publication that has been withdrawn.
  void revoke_after(PublicationId publication, Clock::duration patience);
  /// Revokes and withdraws everything.
  void close();

  // For readers.

  /// How the owner can ask the reader for a sign of life. It is known until `forget`.
  void meet(Reader reader, std::weak_ptr<net::Connection> connection);
  void lease_keys(Reader reader, const wire::LeaseKeysT& request, const net::Responder& responder);
  void lease_share(Reader reader, const wire::LeaseShareT& request,
                   const net::Responder& responder);
  void digest(Reader reader, wire::DigestRequestT request, const net::Responder& responder);
  void confirm(Reader reader, const wire::ConfirmT& request, const net::Responder& responder);
  void fingerprint(wire::FingerprintRequestT request, const net::Responder& responder);
  [[nodiscard]] wire::PlacesT places(ManifestId manifest) const;
  void begin_read(Reader reader, std::span<const LeaseId> leases);
  void release(Reader reader, std::span<const LeaseId> leases);
  void forget(Reader reader);

  void read_out(MetricList& list) const;

 private:
  struct Retirement;
  struct Publication {
    std::shared_ptr<Retirement> retirement;  ///< First, so that it is destroyed last.
    PublicationId id{};
    Hold memory;
    std::shared_ptr<WriteGuard> guard;
    ShareVersion share;
  };
  /// Dropping the last reference may block or call out, so it is done without the mutex.
  using Publications = std::vector<std::shared_ptr<Publication>>;

  struct LeaseRecord {
    Publications held;
    std::optional<std::int64_t> word;  ///< Set while it is granted.
    std::uint64_t generation = 0;
    Hold lasting;  ///< Digests are worked on until this is let go.
    /// Set while its reader is only waiting. One that is silent for so long is not waited for.
    Clock::duration silence_limit{};
    std::unique_ptr<net::Timer> ping_timer;

    // A reservation:
    MemberId member{};
    std::uint64_t min_version = 0;
    bool copies_only = false;
    std::optional<net::Responder> waiting;
    Clock::time_point keeps_superseded_until;
  };
  using Fingerprints = std::shared_ptr<const std::vector<std::uint64_t>>;
  struct MemberState {
    std::map<std::uint64_t, std::shared_ptr<Publication>> offered;  ///< By version.
    std::shared_ptr<Publication> copies;
    std::uint64_t next_version = 0;  ///< No lower one can come.
    /// By version and manifest. Replicas are compared after some of them have moved on.
    std::map<std::pair<std::uint64_t, ManifestId>, Fingerprints> recent;
  };
  using LeaseKey = std::pair<Reader, LeaseId>;

  [[nodiscard]] std::shared_ptr<Publication> make_publication(Publication publication) const;
  [[nodiscard]] static bool serves(const Publication& offer, const LeaseRecord& reservation);
  LeaseRecord& lease_for(Reader reader, LeaseId id);
  void grant(LeaseRecord& lease, Publications publications);
  void end(LeaseRecord& lease, Publications& dropped);
  [[nodiscard]] wire::LeaseStateT state_of(const LeaseRecord& lease) const;
  void reply(const LeaseRecord& lease, const net::Responder& responder) const;
  /// For a lease that a reader has asked for: refuses it if the memory has changed.
  void reply_if_unchanged(const LeaseRecord& lease, const net::Responder& responder) const;
  /// Replies with the result of `work`, which gets the publications and may take long.
  using Work = std::function<Bytes(const Publications&, const std::function<void()>& check_lease)>;
  void answer_later(const Publications& publications, const std::weak_ptr<void>& lasting,
                    const net::Responder& responder, Work work) const;
  const LeaseRecord& granted(Reader reader, LeaseId id) const;
  void ping(const LeaseKey& key, LeaseRecord& lease);
  void reply_on_arrival(LeaseRecord& lease, std::size_t entries,
                        const net::Responder& responder) const;
  void start_patience(const std::shared_ptr<Retirement>& retirement, Clock::duration patience);
  void revoke(const Retirement* retirement);

  std::shared_ptr<datapath::Transports> transports_;
  datapath::Block words_;
  std::shared_ptr<net::Reactor> reactor_;

  mutable std::mutex mutex_;
  std::unordered_map<PublicationId, std::shared_ptr<Publication>> offered_;
  std::unordered_map<MemberId, MemberState> members_;
  std::unordered_map<ManifestId, std::weak_ptr<const Bytes>> places_;
  std::map<LeaseKey, LeaseRecord> leases_;
  std::unordered_map<Reader, std::weak_ptr<net::Connection>> connections_;
  std::vector<std::int64_t> free_words_;
  std::int64_t words_used_ = 0;
  std::uint64_t last_generation_ = 0;
  std::uint64_t revoked_ = 0;
};

}  // namespace shardwire::engine
