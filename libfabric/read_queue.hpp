#pragma once

#include <atomic>
#include <deque>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "layout/run_cursor.hpp"
#include "libfabric/objects/endpoint.hpp"

namespace shardwire::libfabric {

/// Whether a channel works. Its NICs' threads share it.
class ChannelHealth : Immovable {
 public:
  explicit ChannelHealth(std::string peer) : peer_(std::move(peer)) {}

  [[nodiscard]] bool healthy() const { return !broken_ && !owner_lost_; }
  /// How its jobs end, once it is not healthy.
  [[nodiscard]] transport::Outcome outcome() const;

  void when_broken(const std::function<void()>& hang_up);
  void fail(std::string_view reason, bool bystander);
  void lose_owner() { owner_lost_ = true; }

 private:
  [[nodiscard]] transport::Outcome lost(std::string_view reason, bool bystander) const;

  std::string peer_;
  mutable std::mutex mutex_;
  std::function<void()> hang_up_;
  transport::Outcome outcome_;  ///< Fixed once it is broken.
  std::atomic<bool> broken_ = false;
  std::atomic<bool> owner_lost_ = false;
};

/// How one NIC reads a segment.
struct Target {
  PeerHandle peer;
  std::uint64_t key = 0;
  std::uint64_t address = 0;   ///< Of the source region's first byte.
  void* descriptor = nullptr;  ///< Of the destination.
};

struct QueuedJob {
  std::shared_ptr<ChannelHealth> channel;
  transport::JobId id = 0;
  transport::Job job;
  std::vector<Target> targets;  ///< One for each segment.
  /// Its destination lasts as long as the NIC, and its failure leaves the channel healthy. Once
  /// posted it ends only with an answer, however late, or with the endpoint.
  bool is_probe = false;
  Clock::time_point cancel_at = Clock::time_point::max();  ///< Only for a probe.
  std::string nic;                                         ///< For its outcome.
  std::string peer_nic;
};

/// The endpoint by which one NIC reads from all owners, since EFA has only a few hundred queue
/// pairs. Only that NIC's thread calls it. Once closed it stays so.
class ReadQueue : Immovable {
 public:
  explicit ReadQueue(const Domain& domain);

  /// Null once it is closed.
  [[nodiscard]] Endpoint* endpoint() const { return endpoint_.get(); }

  void join(std::shared_ptr<ChannelHealth> channel) { channels_.insert(std::move(channel)); }
  /// The last to leave closes it, and so does one that leaves too many unanswered probes behind.
  void leave(const std::shared_ptr<ChannelHealth>& channel);

  void add(QueuedJob job);
  void cancel(const ChannelHealth* channel, transport::JobId id);

  /// Posts, polls and ends jobs. Returns whether anything happened.
  bool advance();
  /// Probes that nobody waits for do not count.
  [[nodiscard]] bool has_jobs() const { return !jobs_.empty(); }
  /// Whether the provider has put a read off, as it does while it connects. No event follows that.
  [[nodiscard]] bool must_retry() const { return must_retry_; }

 private:
  struct ActiveJob : QueuedJob {
    std::size_t segment = 0;
    std::optional<layout::RunCursor> cursor;  ///< Into that segment, once it is begun.
    int outstanding = 0;
    std::uint64_t operations = 0;
    std::optional<transport::Outcome> stopped;  ///< Once it is set, nothing more is posted.
    Clock::time_point drain_by = Clock::time_point::max();
  };
  struct Operation {
    fi_context2 context{};  ///< The provider's to use. It comes first.
    ActiveJob* work = nullptr;
  };

  bool post(ActiveJob& work);
  void end(std::list<ActiveJob>::iterator work);
  void complete(void* context, const std::string& failure);
  static void stop(ActiveJob& work, transport::Outcome outcome);
  static void fail_job(ActiveJob& work, const std::string& reason);
  void close();

  std::int64_t longest_read_;
  std::set<std::shared_ptr<ChannelHealth>> channels_;
  std::list<ActiveJob> jobs_;
  std::list<ActiveJob> unanswered_;  ///< Probes that were stopped after they had been posted.
  std::deque<Operation> operations_;
  std::vector<Operation*> unused_;
  bool must_retry_ = false;
  std::unique_ptr<Endpoint> endpoint_;
};

}  // namespace shardwire::libfabric
