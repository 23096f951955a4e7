#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "transport/transport.hpp"
#include "verbs/queues/poller.hpp"
#include "verbs/queues/queue_pair.hpp"
#include "verbs/queues/send_queue.hpp"
#include "verbs/queues/unroller.hpp"

namespace shardwire::verbs {

/// One queue pair of a rail, and the jobs that it runs in order. Any thread may call it. After a
/// failure it stays broken.
class Lane final : public Poller::Watcher {
 public:
  static std::shared_ptr<Lane> create(Poller& poller, const Port& port, std::string peer);
  Lane(const Port& port, std::string peer);
  ~Lane() override;

  [[nodiscard]] const QueueEnd& end() const { return queue_.pair().end(); }
  /// Fixed once it is connected.
  [[nodiscard]] const RequestRules& rules() const { return rules_; }
  [[nodiscard]] bool healthy() const { return healthy_; }
  /// The jobs that have not ended.
  [[nodiscard]] std::size_t backlog() const { return backlog_; }
  [[nodiscard]] std::int64_t backlog_bytes() const { return backlog_bytes_; }
  /// Of all the jobs that it has been given.
  [[nodiscard]] std::int64_t taken_bytes() const { return taken_bytes_; }
  /// Fixed once it is connected.
  [[nodiscard]] bool takes_messages() const { return takes_messages_; }

  void connect(const Path& path, const QueueEnd& peer, bool takes_messages = false);
  /// Makes a failure of this lane break `lanes` too, as well as those tied before. Their jobs then
  /// end with `Outcome::bystander`.
  void tie_to(const std::vector<std::shared_ptr<Lane>>& lanes);
  void read(transport::JobId id, transport::Job job);
  void cancel(transport::JobId id);
  /// Takes completions on this thread.
  void poll();
  void stop_polling();
  /// Ends every job with PeerLost as soon as the device allows.
  void abandon(const std::string& reason);

  [[nodiscard]] const Device& device() const override { return *device_; }
  void on_completions() override;
  void on_alarm() override;
  void on_fatal_event(ibv_event_type event) override;

 private:
  struct Task {
    transport::JobId id = 0;
    transport::Job job;
    std::int64_t bytes = 0;
    transport::Outcome outcome;
    std::uint64_t last_request = 0;
    bool fully_posted = false;
    /// Once cancelled: when to stop waiting for its requests, and break the lane.
    std::optional<Clock::time_point> grace_end;
  };
  using Tasks = std::list<Task>;

  /// Makes a change under the lock, moves every job on, and then reports those that have ended.
  template <class Change>
  void update(Change change);

  void on_sibling_failure();
  void take_completions(bool arm);
  void post_more();
  void retire(Tasks& ended);
  void fail_request(const SendQueue::Failure& failure);
  /// Stops posting and drains. `bystanders` says that the cause is not this lane's link.
  void mark_broken(const std::string& reason, bool bystanders);
  void force_drain();
  [[nodiscard]] Error error(ErrorCode code, std::string_view reason) const;

  const Device* device_;
  std::atomic<int>* busy_lanes_;
  std::string peer_;
  std::atomic<bool> healthy_ = true;
  std::atomic<std::size_t> backlog_ = 0;
  std::atomic<std::int64_t> backlog_bytes_ = 0;
  std::atomic<std::int64_t> taken_bytes_ = 0;

  std::mutex mutex_;
  SendQueue queue_;
  RequestRules rules_;
  bool takes_messages_ = false;
  bool is_armed_ = true;    ///< The poller will hear of the next completion.
  bool is_polled_ = false;  ///< Every job is, so there is no need to arm.
  std::string port_name_;
  std::string peer_port_name_;
  std::vector<std::weak_ptr<Lane>> siblings_;
  Tasks waiting_;
  Tasks running_;
  Tasks withdrawn_;
  Tasks spare_;  ///< Of jobs that have ended, so that the next need not allocate.
  /// What is left to post of the last running task.
  std::optional<Unroller> unroller_;
  /// Once broken: how a job ends that has no error of its own.
  std::optional<transport::Outcome> broken_;
  Clock::time_point drain_end_;
};

}  // namespace shardwire::verbs
