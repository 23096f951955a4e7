#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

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
  [[nodiscard]] PeerHandle find(const Nic& reader, std::uint32_t owner) const;

  /// `nic` has an open rail.
  void start(Nic& nic, QueuedJob job);
  void cancel(transport::JobId job);
  transport::JobId next_job() { return ++last_job_; }

 private:
  using Pair = std::pair<const Nic*, std::uint32_t>;
  struct Rail {
    PeerHandle peer;  ///< Null if the probe has failed.
    std::string failure;
  };
  using RailMap = std::map<Pair, Rail>;

  /// Returns the address of its endpoint.
  Bytes join(Nic& nic);
  /// Throws PeerLost if the endpoint has been closed. Only for the thread of `nic`.
  Endpoint& endpoint_of(Nic& nic) const;
  std::shared_ptr<ReadQueue> queue_of(Nic& nic) const;
  RailMap probe(const std::vector<Nic*>& readers, const wire::AnswerT& answer,
                const std::function<void()>& await_owner, const Deadline& deadline);
  /// False if one has not been tried. Throws if all have failed.
  bool are_open(const std::vector<Nic*>& readers, const std::vector<std::uint32_t>& owners) const;

  std::uint64_t id_ = random_id();
  std::shared_ptr<ChannelHealth> health_;
  std::string owner_;
  std::atomic<transport::JobId> last_job_ = 0;
  mutable std::mutex mutex_;
  std::map<Nic*, std::shared_ptr<ReadQueue>> queues_;
  RailMap rails_;
};

}  // namespace shardwire::libfabric
