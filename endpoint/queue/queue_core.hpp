#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>

#include "core/concurrency/this_process.hpp"
#include "endpoint/queue/carrier.hpp"
#include "endpoint/queue/event_file.hpp"

namespace shardwire::endpoint {

/// Drives a carrier from the caller's thread: it spins, sleeps, and times posts out.
class QueueCore : Immovable {
 public:
  QueueCore(const std::shared_ptr<EndpointCore>& endpoint,
            const std::vector<std::shared_ptr<RegionCore>>& local, Remotes remote,
            const QueueOptions& options);
  ~QueueCore() { close(); }

  std::uint64_t post(bool writes, const Blocks& blocks, std::optional<std::string_view> notify,
                     const CudaStreams& streams);
  std::size_t poll(std::span<Completion> completions, Seconds timeout);
  void wait();
  int fd();
  void cancel();
  [[nodiscard]] const std::string& transport() const { return parts_.posts.transport(); }
  [[nodiscard]] CallTracker& calls() { return parts_.calls; }
  void close();

 private:
  using Lock = std::unique_lock<std::mutex>;

  void connect(const Deadline& deadline);
  void refuse_forked_child() const;
  Lock enter();
  /// Returns once `is_done` or the deadline has passed. It lets go of the lock meanwhile.
  template <class IsDone>
  void drive(Lock& lock, const Deadline& deadline, const IsDone& is_done);
  bool step();
  void sleep(Lock& lock, const Deadline& deadline);
  void begin_stopping();
  void stop_and_wait(Lock& lock);
  /// When the posts in progress time out, or stop waiting for the peer to confirm.
  [[nodiscard]] Clock::time_point alarm() const;
  void update_event_file();

  QueueParts parts_;
  pid_t process_ = this_process();
  Posts& posts_ = parts_.posts;
  std::atomic<bool> stop_is_wanted_ = false;  ///< By a thread that waits for the mutex.
  std::mutex mutex_;
  bool closed_ = false;
  int sleepers_ = 0;
  std::unique_ptr<Carrier> carrier_;
  std::optional<Clock::time_point> abandon_at_;  ///< While the posts are being stopped.
  std::optional<EventFile> event_file_;
  std::deque<OnClose> followed_;
};

}  // namespace shardwire::endpoint
