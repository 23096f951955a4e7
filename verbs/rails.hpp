#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <stop_token>
#include <vector>

#include "core/concurrency/thread_pool.hpp"
#include "core/immovable.hpp"
#include "transport/transport.hpp"
#include "verbs/dialer.hpp"
#include "verbs/port_history.hpp"
#include "verbs/queues/lane.hpp"

namespace shardwire::verbs {

/// The rails to one owner. It gives each job to a lane, and opens more lanes in the background when
/// jobs have use for them. A broken lane breaks them all. Any thread may call it.
class Rails : public std::enable_shared_from_this<Rails>, Immovable {
 public:
  /// `first` has a lane on at least one of `pairs`, and none elsewhere.
  static std::shared_ptr<Rails> create(PortHistory& history, ThreadPool& openers,
                                       std::unique_ptr<Dialer> dialer, transport::Remote remote,
                                       const std::vector<PortPair>& pairs, const Dialed& first);
  Rails(PortHistory& history, ThreadPool& openers, std::unique_ptr<Dialer> dialer,
        transport::Remote remote, const std::vector<PortPair>& pairs);

  /// With every lane open.
  [[nodiscard]] transport::LinkModel model() const;
  [[nodiscard]] bool healthy() const;

  transport::JobId read(transport::Job job);
  void cancel(transport::JobId id);
  /// Drops the lanes, and gives up opening others. No call may follow.
  void close();

 private:
  struct Rail {
    PortPair pair;
    Path path;
    std::size_t most_lanes = 1;
    std::size_t lanes = 0;
    std::size_t wanted = 0;        ///< Further lanes, until the try to open them has ended.
    bool worth_waiting = false;    ///< Its first lane is wanted, and nothing speaks against it.
    Clock::time_point retry_at{};  ///< Set by a failure.
  };

  // These expect the lock to be held.
  /// Null if the job should wait for a lane that is being opened.
  std::shared_ptr<Lane> place(const transport::Job& job);
  [[nodiscard]] const std::shared_ptr<Lane>& best_lane(const transport::Segment& segment) const;
  Rail* rail_to_open(const transport::Segment& segment, const Lane& best);
  [[nodiscard]] bool may_open(const Rail& rail) const;
  void want_lane(Rail& rail);
  void adopt(const Dialed& dialed);
  void place_waiting();

  // These run on a thread of `openers_`.
  void open_wanted();
  /// None once nothing is wanted.
  std::vector<PortPair> take_wanted();
  Dialed dial(const std::vector<PortPair>& pairs);

  void record(const Dialed& dialed) const;

  PortHistory* history_;
  ThreadPool* openers_;
  std::unique_ptr<Dialer> dialer_;
  transport::Remote remote_;
  std::stop_source closed_;

  mutable std::mutex mutex_;
  std::vector<Rail> rails_;
  std::vector<std::shared_ptr<Lane>> lanes_;
  std::map<transport::JobId, transport::Job> waiting_;
  transport::JobId last_job_ = 0;
  bool opening_ = false;
};

}  // namespace shardwire::verbs
