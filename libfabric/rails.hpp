#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "core/concurrency/mailbox.hpp"
#include "core/random.hpp"
#include "libfabric/nics.hpp"

namespace shardwire::libfabric {

/// The pairs of NICs by which a channel reaches its owner. Any thread may call it.
class Rails : Immovable {
 public:
  Rails(std::shared_ptr<ChannelHealth> health, std::string owner)
      : health_(std::move(health)), owner_(std::move(owner)) {}
  ~Rails();

  /// Opens and probes those that `pair_nics` gives, unless that has been done. With no `owners`, it
  /// starts the channel. Throws Unsupported if none of them works.
  void open(const std::vector<Nic*>& readers, const std::vector<std::uint32_t>& owners,
            const transport::Handshake& handshake, const Deadline& deadline);
  /// Null unless that rail is open and has passed its probe.
  [[nodiscard]] PeerHandle find(Nic& reader, std::uint32_t owner) const;
  /// Of those NICs of the owner, which have open rails, joined by '+'.
  [[nodiscard]] std::string names_of(const std::set<std::uint32_t>& owners) const;
  /// Probes those that have failed, if it is time to. It does not wait.
  void probe_again();

  /// `nic` has an open rail.
  void start(Nic& nic, QueuedJob job);
  void cancel(transport::JobId job);
  transport::JobId next_job() { return ++last_job_; }

 private:
  using Pair = std::pair<Nic*, std::uint32_t>;
  /// The result of one probe.
  struct Verdict {
    std::atomic<bool> given = false;
    std::string failure;  ///< Fixed once it is given. Empty for a pass.
  };
  struct Rail {
    PeerHandle peer;  ///< Null if an end has no endpoint for it.
    wire::KeyT probe_source;
    std::shared_ptr<Verdict> verdict = std::make_shared<Verdict>();

    [[nodiscard]] bool works() const { return verdict->given && verdict->failure.empty(); }
  };
  using RailMap = std::map<Pair, Rail>;

  /// Joins the queues of `readers`, and leaves no address for those that have none. Throws if that
  /// is all of them.
  wire::OfferT make_offer(const std::vector<Nic*>& readers);
  /// Returns the address of its endpoint.
  Bytes join(Nic& nic);
  /// Throws PeerLost if the endpoint has been closed. Only for the thread of `nic`.
  Endpoint& endpoint_of(Nic& nic) const;
  std::shared_ptr<ReadQueue> queue_of(Nic& nic) const;
  RailMap probe(const std::vector<Nic*>& readers, const wire::AnswerT& answer,
                const std::function<void()>& await_owner, const Deadline& deadline);
  /// A job that gives the rail's verdict, and tells `passes`, if there is one.
  QueuedJob probe_of(const Nic& nic, const Rail& rail,
                     const std::shared_ptr<Mailbox<bool>>& passes) const;
  /// False if one has not been tried. Throws if all have failed.
  bool are_open(const std::vector<Nic*>& readers, const std::vector<std::uint32_t>& owners) const;

  std::uint64_t id_ = random_id();
  std::shared_ptr<ChannelHealth> health_;
  std::string owner_;
  std::atomic<transport::JobId> last_job_ = 0;
  mutable std::mutex mutex_;
  std::map<Nic*, std::shared_ptr<ReadQueue>> queues_;
  RailMap rails_;
  std::map<std::uint32_t, std::string> names_;  ///< Of the owner's NICs.
  Clock::duration pause_{};
  Clock::time_point probe_again_at_ = Clock::time_point::max();
};

}  // namespace shardwire::libfabric
