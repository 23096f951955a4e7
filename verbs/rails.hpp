#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <vector>

#include "core/concurrency/thread_pool.hpp"
#include "core/immovable.hpp"
#include "transport/transport.hpp"
#include "verbs/dialer.hpp"
#include "verbs/gpu_direct.hpp"
#include "verbs/rail_set.hpp"

namespace shardwire::verbs {

/// Runs one owner's jobs on its rails. In the background it opens the lanes and gets the keys that
/// jobs have use for. A broken lane breaks them all. Any thread may call it.
class Rails : public std::enable_shared_from_this<Rails>, Immovable {
 public:
  /// What the channels of a transport share.
  struct Shared {
    PortHistory* history;
    ThreadPool* openers;
    GpuDirect* gpu_direct;
  };

  /// `first` has a lane on at least one of `matched`, and none elsewhere.
  static std::shared_ptr<Rails> create(const Shared& shared, std::unique_ptr<Dialer> dialer,
                                       transport::Remote remote,
                                       const std::vector<PortPair>& matched, const Dialed& first);
  Rails(const Shared& shared, std::unique_ptr<Dialer> dialer, transport::Remote remote,
        const std::vector<PortPair>& matched);

  [[nodiscard]] transport::LinkModel model() const;
  [[nodiscard]] bool healthy() const;

  transport::JobId read(transport::Job job);
  /// Messages all go on the first lane, which keeps them in order.
  [[nodiscard]] bool takes_messages() const;
  /// With no lock held.
  void for_each_lane(void (Lane::*call)());
  void cancel(transport::JobId id);
  /// Drops the lanes, and gives up opening others. No call may follow.
  void close();

 private:
  /// A job goes to a lane, ends at once, or with neither waits.
  struct Placed {
    std::shared_ptr<Lane> lane;
    std::optional<transport::Outcome> end;
  };
  /// With neither, no rail can carry the job.
  struct Choice {
    std::shared_ptr<Lane> lane;
    bool waits = false;
  };
  struct Waiting {
    transport::Job job;
    Clock::time_point started;
  };
  /// One turn of background work.
  struct Errand {
    std::vector<PortPair> pairs;
    std::vector<KeyRequest> local_keys;
    std::vector<KeyRequest> owner_keys;
  };

  // These expect the lock to be held.
  Placed place(const transport::Job& job, Clock::time_point started);
  Choice choose(const Reach& reach);
  /// The best for which the owner need not be asked, or null.
  std::shared_ptr<Lane> lane_without_owner(const Reach& reach);
  /// Whether a thread is at work on what is wanted.
  bool start_errands();
  void place_waiting();
  void take_keys(const std::vector<KeyRequest>& asked, const std::vector<KeyReply>& replies);
  void take_failure(const Errand& errand, const Error& error);

  // These run on a thread of the openers.
  void run_errands();
  /// None once nothing is wanted.
  std::optional<Errand> take_errand();
  void run(const Errand& errand);
  /// Asks until the owner has answered each. Throws Timeout.
  void fetch_keys(std::vector<KeyRequest> keys);
  [[nodiscard]] transport::Handshake handshake_within(Seconds limit) const;

  Shared shared_;
  std::unique_ptr<Dialer> dialer_;
  transport::Remote remote_;
  std::stop_source closed_;

  mutable std::mutex mutex_;
  RailSet rails_;
  KeyRequests wanted_keys_;
  std::map<transport::JobId, Waiting> waiting_;
  transport::JobId last_job_ = 0;
  bool at_work_ = false;
  Refusal
      silence_;  ///< The owner did not answer last time, so for a while jobs avoid waiting for it.
};

}  // namespace shardwire::verbs
