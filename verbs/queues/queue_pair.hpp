#pragma once

#include <cstdint>

#include "verbs/devices/address.hpp"
#include "verbs/devices/driver.hpp"
#include "verbs/devices/hardware.hpp"
#include "verbs/handshake/wire.hpp"

namespace shardwire::verbs {

/// The way from one of our ports to a peer's.
struct Path {
  const Port* port = nullptr;
  PortAddress local;
  PortAddress remote;
  bool is_cross = false;  ///< The ports are not each other's likeliest partners.

  [[nodiscard]] const Device& device() const { return *port->device; }
  [[nodiscard]] ibv_ah_attr address_vector() const;
};

/// One end of a reliable connection.
class QueuePair {
 public:
  /// An end that posts requests, and that the peer can do nothing with. `context` comes back in its
  /// asynchronous events.
  static QueuePair for_reader(const Port& port, ibv_cq* completions, std::uint32_t depth,
                              std::uint32_t scatter_entries, void* context);
  /// An end that only serves: `reads_in_flight` READs at once, and WRITEs to regions that allow
  /// them. Given a queue for the completions of `receives`, it takes SENDs too.
  static QueuePair for_owner(const Port& port, std::uint8_t reads_in_flight,
                             ibv_cq* completions = nullptr, std::uint32_t receives = 1);

  /// Null once destroyed.
  [[nodiscard]] ibv_qp* get() const { return pair_.get(); }
  [[nodiscard]] const QueueEnd& end() const { return end_; }

  /// On RoCE the kernel may take a second to give up on finding the peer's Ethernet address.
  void connect(const Path& path, const QueueEnd& peer);
  /// Makes every request end, those posted later too. Returns false if the driver refuses.
  bool flush();
  /// Returns whether the device is sure to have let go of the pair.
  bool destroy();

 private:
  QueuePair(const Port& port, ibv_qp_init_attr shape, unsigned peer_rights, int reads_in_flight);

  void modify(ibv_qp_attr attributes, int mask, const char* action);

  Handle<ibv_qp> pair_;
  QueueEnd end_;
};

}  // namespace shardwire::verbs
