#include "engine/client/group_pipeline.hpp"

#include <condition_variable>
#include <mutex>
#include <optional>
#include <utility>

#include "core/concurrency/thread.hpp"
#include "core/fail.hpp"

namespace shardwire::engine {
namespace {

class Pipeline : Immovable {
 public:
  Pipeline(std::span<const std::size_t> ends, const GroupedRead& read, const ReadOptions& options,
           const Deadline& deadline)
      : ends_(ends),
        options_(options),
        deadline_(deadline),
        reader_(start_thread("shardwire-read", [this, &read] { run(read); })) {}

  ~Pipeline() {
    stop_.request_stop();
    reader_.join();
  }

  Report finish(const std::function<void(std::size_t)>& unload) {
    std::unique_lock lock(mutex_);
    while (!failure_ && (progress_ || !report_ || unloaded_ < arrived_)) {
      const auto has_news = [this] {
        return failure_ || report_ || progress_ || unloaded_ < arrived_;
      };
      // The read keeps the time, and says best what it was waiting for.
      if (!deadline_.try_wait(changed_, lock, has_news)) changed_.wait(lock, has_news);
      const auto progress = std::exchange(progress_, {});
      const bool unloads = !failure_ && unloaded_ < arrived_;
      lock.unlock();
      if (progress) options_.progress(progress->first, progress->second);
      if (unloads) unload(unloaded_);
      lock.lock();
      if (unloads) ++unloaded_;
      changed_.notify_all();
    }
    if (failure_) std::rethrow_exception(failure_);
    return *report_;
  }

  [[nodiscard]] bool has_failed_cleanly() {
    const std::lock_guard lock(mutex_);
    return failure_ && arrived_ == 0;
  }

 private:
  void run(const GroupedRead& read) {
    const Deadline deadline = deadline_.stopped_by(stop_.get_token());
    std::optional<Report> report;
    const std::exception_ptr failure = attempt([&] {
      ReadOptions options = options_;
      // A callback may close the objects of its call, which only the caller's thread can defer.
      if (options.progress) {
        options.progress = [this](std::uint64_t done, std::uint64_t total) {
          const std::lock_guard lock(mutex_);
          progress_.emplace(done, total);
          changed_.notify_all();
        };
      }
      report = read([&](std::size_t targets) { hand_over(targets, deadline); }, options, deadline);
    });
    const std::lock_guard lock(mutex_);
    failure_ = failure;
    report_ = std::move(report);
    changed_.notify_all();
  }

  void hand_over(std::size_t targets, const Deadline& deadline) {
    std::unique_lock lock(mutex_);
    if (targets < ends_[arrived_]) return;
    ++arrived_;
    changed_.notify_all();
    if (arrived_ == ends_.size()) return;
    deadline.wait(
        changed_, lock, [this] { return unloaded_ + 1 >= arrived_; },
        "waiting for staged tensors to be loaded");
  }

  std::span<const std::size_t> ends_;
  const ReadOptions& options_;
  const Deadline& deadline_;
  std::stop_source stop_;

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::size_t arrived_ = 0;
  std::size_t unloaded_ = 0;
  std::optional<std::pair<std::uint64_t, std::uint64_t>> progress_;
  std::optional<Report> report_;
  std::exception_ptr failure_;

  std::thread reader_;  ///< Last, since it uses all the rest.
};

}  // namespace

Report read_in_groups(std::span<const std::size_t> ends, const GroupedRead& read,
                      const std::function<void(std::size_t)>& unload, const ReadOptions& options,
                      const Deadline& deadline) {
  Pipeline pipeline(ends, read, options, deadline);
  try {
    return pipeline.finish(unload);
  } catch (const Error& error) {
    throw Error(error.code(), error.what(), error.partial() || !pipeline.has_failed_cleanly());
  }
}

}  // namespace shardwire::engine
