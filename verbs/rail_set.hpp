#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "transport/link_model.hpp"
#include "verbs/dialer.hpp"
#include "verbs/port_history.hpp"
#include "verbs/queues/lane.hpp"
#include "verbs/reach.hpp"

namespace shardwire::verbs {

/// The rails that could reach one owner, and their lanes. It decides which lane takes a job and
/// which rail to open next, and does no I/O. One thread at a time may use it.
///
/// Each port has one *matched* rail, to its likeliest partner. The other pairs of ports are *cross*
/// rails, which only some fabrics connect.
class RailSet {
 public:
  struct Rail {
    PortPair pair;
    bool is_cross = false;
    bool worth_waiting = false;  ///< Its first lane is wanted, and nothing speaks against it.
    bool has_failed = false;
    std::uint32_t most_lanes = 1;
    std::uint32_t lanes = 0;
    std::uint32_t wanted = 0;      ///< Further lanes, until the try to open them has ended.
    Clock::time_point retry_at{};  ///< Set by a failure.
  };

  RailSet(PortHistory& history, Ports ports, const std::vector<PortPair>& matched);

  /// With every matched rail open.
  [[nodiscard]] transport::LinkModel model() const;
  [[nodiscard]] bool healthy() const;
  [[nodiscard]] const std::vector<std::shared_ptr<Lane>>& lanes() const { return lanes_; }
  [[nodiscard]] bool wants_lanes() const { return wanted_ > 0; }

  /// The best of the lanes whose keys at each end are no worse than these. Null if there is none.
  std::shared_ptr<Lane> best_lane(const Reach& reach, Keyed local, Keyed owner);
  /// Wants the lanes that a job has use for, besides its `best`. Returns whether it should wait for
  /// one of those, or for what it has added to `keys`.
  bool want_lanes(const Reach& reach, const Lane* best, KeyRequests& keys);
  /// No job may ever ask for these, and first lanes avoid them until a probe is answered.
  void want_doubted();
  /// A pair for each lane that is wanted, but for those that another channel is probing.
  std::vector<PortPair> take_wanted();

  /// Takes the result of a try to open `pairs`, and the ports as they are now.
  void adopt(const std::vector<PortPair>& pairs, const Dialed& dialed, const Ports& ports);
  /// Wants nothing any more, and pauses. For a fault that is no single rail's.
  void give_up(bool as_failed);
  std::vector<std::shared_ptr<Lane>> take_lanes();

  /// Tells the history and the log. Only the thread that calls `adopt` may, and needs no lock.
  void record(const Dialed& dialed, const std::string& peer) const;

 private:
  /// The least distances at each end, among the ports that are active and may get keys.
  struct Nearest {
    Distance local = Distance::Far;
    Distance owner = Distance::Far;
  };

  [[nodiscard]] Path path(const Rail& rail) const;
  [[nodiscard]] std::uint32_t local_device(const Rail& rail) const;
  [[nodiscard]] std::uint32_t owner_device(const Rail& rail) const;
  [[nodiscard]] Remoteness remoteness(const Reach& reach, const Rail& rail) const;
  [[nodiscard]] Keyed keyed(const Reach& reach, const Rail& rail) const;
  [[nodiscard]] Nearest nearest(const Reach& reach) const;

  Rail* rail_nearer_to_gpus(const Reach& reach, const Nearest& nearest, const Lane* best);
  Rail* rail_nearer_to_hosts(const Reach& reach, const Nearest& nearest, const Lane& best);
  Rail* rail_for_backlog(const Reach& reach, const Nearest& nearest, const Lane& best);
  [[nodiscard]] bool may_open(const Rail& rail) const;
  [[nodiscard]] bool is_needless(const Reach& reach, const Nearest& nearest,
                                 const Rail& rail) const;
  [[nodiscard]] bool is_promising(const Rail& rail) const;
  void want_lane(Rail& rail);
  void drop_wanted(Rail& rail, std::uint32_t count);

  PortHistory* history_;
  Ports ports_;
  std::vector<Rail> rails_;  ///< The matched ones first.
  std::vector<std::shared_ptr<Lane>> lanes_;
  std::size_t wanted_ = 0;
  std::size_t turn_ = 0;
};

}  // namespace shardwire::verbs
