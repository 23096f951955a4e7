#pragma once

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "core/concurrency/backoff.hpp"
#include "datapath/memory/region.hpp"
#include "datapath/peer_address.hpp"
#include "net/rpc/connection.hpp"

namespace shardwire::datapath {

using transport::is_transport_failure;

/// A channel to a peer, and the regions that were imported over it.
struct Link {
  std::shared_ptr<Transports> keep_alive;
  transport::Transport* transport = nullptr;
  std::shared_ptr<transport::Channel> channel;

  struct Entry {
    /// Takes the reply to the owner's withdrawal, which goes out once every import has been closed.
    std::shared_ptr<Hold> unmap_ack = std::make_shared<Hold>();
    std::shared_ptr<transport::RemoteMemory> memory;  ///< None while the import is in progress.
    Device device;
  };
  std::unordered_map<RegionId, Entry> imported;  ///< Guarded by the peer's mutex.
};

/// A region as one link sees it: readable, or refused for a reason that another link may not have.
struct Import {
  std::shared_ptr<transport::RemoteMemory> memory;
  std::optional<Error> refusal;
  Device device;  ///< As the owner numbers its GPUs.
};

/// The reader's side of another process: one control connection, and a link for each transport.
class Peer : public std::enable_shared_from_this<Peer>, Immovable {
 public:
  static std::shared_ptr<Peer> dial(const net::Network& network,
                                    std::shared_ptr<Transports> transports,
                                    const PeerAddress& address);
  explicit Peer(std::shared_ptr<Transports> transports, PeerAddress address);

  [[nodiscard]] const PeerAddress& address() const { return address_; }
  /// Once true it stays so, and the owner has ended all that it held for this connection.
  [[nodiscard]] bool lost() const { return control_->closed(); }
  /// Whether the owner has ever answered on this connection.
  [[nodiscard]] bool was_reached() const { return control_->bytes_received() > 0; }
  /// Whether nothing listens at the owner's address.
  [[nodiscard]] bool was_refused() const { return control_->dial_errno() == ECONNREFUSED; }
  void close() { control_->close(); }

  /// For how long a call has heard nothing from it, by `until`. The call began to wait for it at
  /// `since`, and last got anything from any peer at `progress_at`. A later answer was to some
  /// other call, and must not hide that this one is stuck.
  [[nodiscard]] Seconds quiet_for(Clock::time_point since, Clock::time_point progress_at,
                                  Clock::time_point until) const {
    return until - std::max(since, std::min(heard_->at.load(), progress_at));
  }
  /// Asks for a sign of life, unless the last such request is still open.
  void ping();

  void call(wire::Verb verb, Bytes body, net::Connection::ReplyHandler handler);
  Bytes call(wire::Verb verb, Bytes body, const Deadline& deadline);
  void notify(wire::Verb verb, Bytes body);

  /// The healthy link over `transport`, connected first if need be.
  std::shared_ptr<Link> link(transport::Transport& transport, const Deadline& deadline);
  /// The same if there is one already, else null. It neither waits nor allocates.
  std::shared_ptr<Link> open_link(transport::Transport& transport);
  /// Likewise, what `import` would give.
  std::shared_ptr<transport::RemoteMemory> imported(const Link& link, RegionId region);
  /// Why `transport` did not reach the peer, if it is too soon to try it again.
  struct Refusal {
    Error error;
    Clock::time_point retry_at;
  };
  std::optional<Refusal> recent_refusal(transport::Transport& transport);
  /// One result for each of `regions`. All that are new to the link cost one request together.
  std::vector<Import> import(Link& link, std::span<const RegionId> regions,
                             const Deadline& deadline);
  [[nodiscard]] bool has_imported(RegionId region);
  /// Closes its mappings of the owner's GPU memory that no read is using.
  void release_idle_imports();

 private:
  class Notices;
  struct LinkState {
    std::shared_ptr<Link> link;
    std::optional<Refusal> refusal;
    Backoff refusals{Seconds(2), Seconds(600)};  ///< Probing a dead path is slow.
    bool connecting = false;
  };
  /// Replies write to this, and may outlive the peer.
  struct Heard {
    std::atomic<Clock::time_point> at;  ///< Of the last reply to a `call` with a handler.
    std::atomic<bool> pinging;
  };

  void count(const Bytes& request);
  std::shared_ptr<Link> connect(transport::Transport& transport, const Deadline& deadline);
  void import_new(Link& link, std::span<const RegionId> regions,
                  const std::vector<std::size_t>& unknown, std::vector<Import>& imports,
                  const Deadline& deadline);

  std::shared_ptr<Transports> transports_;
  PeerAddress address_;
  std::shared_ptr<Heard> heard_ = std::make_shared<Heard>();
  std::mutex mutex_;
  std::condition_variable_any connected_;
  std::map<transport::Transport*, LinkState> links_;
  std::shared_ptr<net::Connection> control_;
};

}  // namespace shardwire::datapath
