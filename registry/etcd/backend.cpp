// A session with etcd: one thread that takes transactions in turn, and watches for those that wait.
#include "registry/backend.hpp"

#include <algorithm>
#include <deque>
#include <list>
#include <mutex>
#include <utility>

#include "core/concurrency/thread.hpp"
#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/random.hpp"
#include "registry/etcd/writing.hpp"

namespace shardwire::registry {
namespace etcd {
namespace {

/// A watch takes a connection, so a wait on more ranges watches all records instead.
constexpr std::size_t kMostWatchesPerWait = 4;
constexpr std::chrono::seconds kShortestTimeout{2};
constexpr std::chrono::seconds kLongestTimeout{10};

class EtcdBackend final : public Backend {
 public:
  EtcdBackend(const Settings& settings, Observer& observer)
      : observer_(observer),
        address_(parse_address(settings.address)),
        credentials_(Credentials::from_environment()),
        tls_(address_.tls || !credentials_.authority_file.empty() || !credentials_.key_file.empty()
                 ? make_tls_context(credentials_)
                 : nullptr),
        // A hung etcd member must be noticed in time to renew the lease at another.
        timeout_(address_.endpoints.size() == 1
                     ? kLongestTimeout
                     : std::clamp<Clock::duration>(settings.silence_limit / 3, kShortestTimeout,
                                                   kLongestTimeout)),
        member_(mix_bits(random_id()) % address_.endpoints.size()),
        keyspace_(address_.prefix, settings.token, settings.silence_limit),
        thread_(start_thread("shardwire-etcd", [this] { run(); })) {}

  void connect(Clock::duration pause) override {
    const std::lock_guard lock(mutex_);
    connect_at_ = Clock::now() + pause;
    queue_.clear();
    poller_.wake();
  }

  void send(std::uint64_t request, std::shared_ptr<const Transaction> transaction) override {
    const std::lock_guard lock(mutex_);
    queue_.push_back({request, std::move(transaction)});
    poller_.wake();
  }

  void close(bool awaited) override {
    {
      const std::lock_guard lock(mutex_);
      closed_ = true;
      // Even a session with no records is ended if that is quick: it keeps other tokens out.
      poller_.end_by(Clock::now() + Clock::duration(kCloseLimit) / (awaited ? 1 : 8));
    }
    join_or_detach(thread_);
  }

 private:
  struct Request {
    std::uint64_t id = 0;
    std::shared_ptr<const Transaction> transaction;
    // While it waits:
    Clock::time_point until;
    std::vector<std::unique_ptr<Http>> watches;
  };

  void run() {
    for (bool open = true; open;) {
      try {
        open = step();
      } catch (...) {
        waiting_.clear();
        keyspace_.detach();
        observer_.lost(
            in_context(fmt::format("cannot use etcd at {}", endpoint().text()), current_error()));
        member_ = (member_ + 1) % address_.endpoints.size();
      }
    }
    try {
      keyspace_.leave();
    } catch (const Error& error) {
      log(LogLevel::Debug, error.what());
    }
    waiting_.clear();
    keyspace_.detach();
  }

  bool step() {
    std::unique_lock lock(mutex_);
    if (closed_) return false;
    if (connect_at_ || keyspace_.gateway() == nullptr) {
      const Clock::time_point time = connect_at_.value_or(Clock::time_point::max());
      const bool due = Clock::now() >= time;
      if (due) connect_at_.reset();
      lock.unlock();
      waiting_.clear();
      if (due) {
        open();
      } else {
        sleep_until(time);
      }
    } else if (!queue_.empty()) {
      Request request = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      execute(std::move(request));
      serve_a_waiter();
    } else {
      lock.unlock();
      const Clock::time_point renewal = keyspace_.keep_alive();
      if (!serve_a_waiter() && is_idle()) sleep_until(renewal);
    }
    return true;
  }

  /// Waiting for etcd uses up wake-ups, so this is asked again before sleeping.
  bool is_idle() {
    const std::lock_guard lock(mutex_);
    return queue_.empty() && !connect_at_ && !closed_;
  }

  void sleep_until(Clock::time_point time) {
    for (const Request& request : waiting_) time = std::min(time, request.until);
    poller_.wait(time);
  }

  [[nodiscard]] const net::HostPort& endpoint() const { return address_.endpoints[member_]; }

  void open() {
    reader_.forget();
    bool resumed = false;
    for (std::size_t untried = address_.endpoints.size(); untried-- > 0;) {
      try {
        resumed = keyspace_.attach(
            std::make_unique<Gateway>(Target{endpoint(), tls_, timeout_, &poller_}, credentials_));
        break;
      } catch (const Error& error) {
        if (untried == 0 || error.code() != ErrorCode::PeerLost) throw;
        member_ = (member_ + 1) % address_.endpoints.size();
      }
    }
    observer_.opened({resumed, keyspace_.epoch(), keyspace_.gateway()->local_host()});
  }

  void execute(Request request) {
    const Transaction& transaction = *request.transaction;
    request.until = Clock::now() + transaction.wait;
    Result result;
    try {
      const Writer::Outcome outcome = writer_.apply(transaction);
      result = reader_.read(transaction, outcome.revision);
      result.committed = outcome.committed;
    } catch (const Error& error) {
      if (error.code() == ErrorCode::PeerLost) throw;
      observer_.answered(request.id, in_context("etcd at " + endpoint().text(), error), {});
      return;
    }
    if (!result.committed || is_over(request, result)) {
      observer_.answered(request.id, {}, std::move(result));
    } else {
      watch(std::move(request));
    }
  }

  static bool is_over(const Request& request, const Result& result) {
    const Transaction& transaction = *request.transaction;
    if (Clock::now() >= request.until || is_abandoned(transaction)) return true;
    for (std::size_t i = 0; i < transaction.reads.size(); ++i) {
      const Range& known = transaction.reads[i];
      const RangeResult& now = result.ranges[i];
      if (now.count != known.known_count || now.revision > known.revision) return true;
    }
    return transaction.epoch != result.epoch;
  }

  /// Watches start at the present and a read follows: etcd replays the past only every 100 ms.
  void watch(Request request) {
    const std::vector<Range>& reads = request.transaction->reads;
    request.watches.clear();
    for (const Range& range : reads.size() > kMostWatchesPerWait ? std::vector<Range>(1) : reads) {
      request.watches.push_back(keyspace_.gateway()->watch(keyspace_.span(range)));
    }
    if (!answer_if_over(request)) waiting_.push_back(std::move(request));
  }

  bool answer_if_over(const Request& request) {
    Result result = reader_.read(*request.transaction, 0);
    if (!is_over(request, result)) return false;
    result.committed = true;
    observer_.answered(request.id, {}, std::move(result));
    return true;
  }

  /// Returns whether any needed attention.
  bool serve_a_waiter() {
    const auto due = std::ranges::find_if(waiting_, [](const Request& request) {
      return Clock::now() >= request.until || is_abandoned(*request.transaction) ||
             std::ranges::any_of(request.watches,
                                 [](const auto& http) { return http->has_more(); });
    });
    if (due == waiting_.end()) return false;
    Request request = std::move(*due);
    waiting_.erase(due);
    if (!answer_if_over(request)) watch(std::move(request));
    return true;
  }

  Observer& observer_;
  Address address_;
  Credentials credentials_;
  TlsContext tls_;
  Clock::duration timeout_;
  Poller poller_;

  // For the thread alone:
  std::size_t member_;
  Keyspace keyspace_;
  Reader reader_{keyspace_};
  Writer writer_{keyspace_, reader_};
  std::list<Request> waiting_;

  std::mutex mutex_;
  bool closed_ = false;
  std::optional<Clock::time_point> connect_at_;
  std::deque<Request> queue_;

  std::thread thread_;
};

}  // namespace
}  // namespace etcd

std::unique_ptr<Backend> make_etcd_backend(const Backend::Settings& settings,
                                           Backend::Observer& observer) {
  return std::make_unique<etcd::EtcdBackend>(settings, observer);
}

}  // namespace shardwire::registry
