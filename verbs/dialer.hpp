#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/concurrency/deadline.hpp"
#include "core/immovable.hpp"
#include "transport/transport.hpp"
#include "verbs/devices/hardware.hpp"
#include "verbs/handshake/pairing.hpp"
#include "verbs/handshake/wire.hpp"
#include "verbs/queues/lane.hpp"
#include "verbs/queues/poller.hpp"
#include "verbs/routes.hpp"

namespace shardwire::verbs {

/// Lanes that have answered a probe, and why the other pairs of ports have none.
struct Dialed {
  struct Entry {
    PortPair pair;
    std::shared_ptr<Lane> lane;
  };
  std::vector<Entry> lanes;
  std::map<PortPair, std::string> failures;
};

/// The ports of a reader and of an owner, as they last were.
struct Ports {
  const Hardware* hardware = nullptr;
  std::vector<PortAddress> local;
  std::vector<PortAddress> owner;

  [[nodiscard]] const Port& port(const PortPair& pair) const { return hardware->ports[pair.local]; }
  [[nodiscard]] Path path(const PortPair& pair) const;
  [[nodiscard]] bool compatible(const PortPair& pair) const;
  /// As `rank_pairs`, if every port were active.
  [[nodiscard]] std::vector<PortPair> possible_pairs() const;
};

/// The reader's half of the handshake with one owner. One thread at a time may use it.
class Dialer : Immovable {
 public:
  Dialer(const Hardware& hardware, Poller& poller, std::string peer);

  /// Learns the ports of both ends. Like `open`, it has the owner drop its ends of the lanes that
  /// are gone.
  void refresh(const transport::Handshake& handshake);
  /// Opens and probes a lane for each of `pairs`, in one handshake. A pair may be repeated.
  Dialed open(const std::vector<PortPair>& pairs, RouteChecks& routes,
              const transport::Handshake& handshake, Seconds probe_timeout,
              const Deadline& deadline);
  /// One reply for each of `keys`.
  std::vector<KeyReply> ask_keys(const std::vector<KeyRequest>& keys,
                                 const transport::Handshake& handshake);

  [[nodiscard]] const std::string& peer() const { return peer_; }
  [[nodiscard]] std::uint64_t owner() const { return answer_.owner; }
  [[nodiscard]] const Ports& ports() const { return ports_; }
  /// The next exchange has the owner drop the other lanes from `first_id` on. That they have
  /// expired would not do, since a poller may hold one a little longer.
  void keep_only(const Dialed& dialed, std::uint32_t first_id = 0);

 private:
  Dialed create_lanes(const std::vector<PortPair>& pairs, RouteChecks& routes) const;
  void exchange(Dialed& dialed, const transport::Handshake& handshake,
                const std::vector<KeyRequest>& keys = {});
  void start_lane(const Dialed::Entry& entry, const QueueReply& reply, Dialed& dialed) const;
  void probe_lanes(Dialed& dialed, Seconds timeout, const Deadline& deadline) const;

  const Hardware* hardware_;
  Poller* poller_;
  std::string peer_;
  Ports ports_{hardware_};
  Answer answer_;
  std::map<std::uint32_t, std::weak_ptr<Lane>> offered_;  ///< By the id that the owner knows.
  std::uint32_t last_id_ = 0;
};

/// "mlx5_0:1 (RoCE v2, 10.0.0.7) to mlx5_0:1 (RoCE v2, 10.0.0.8)".
std::string format_path(const Path& path);

}  // namespace shardwire::verbs
