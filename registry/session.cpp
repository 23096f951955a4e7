// The Directory on any back end. After a lost connection it reconnects, writes this process's
// records again (it "announces" them), and resends the requests that had no answer.
#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstdlib>
#include <map>
#include <mutex>
#include <utility>

#include "core/concurrency/backoff.hpp"
#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/random.hpp"
#include "net/rpc/connection.hpp"
#include "registry/backend.hpp"
#include "registry/etcd_settings.hpp"
#include "registry/ledger.hpp"

namespace shardwire::registry {
namespace {

using namespace std::chrono_literals;

/// Opening takes at most this, or three times the silence limit if that is longer.
constexpr Clock::duration kOpenLimit = 30s;
/// A wrong address is refused sooner. A first connection that fails later may have met a busy host.
constexpr Clock::duration kPromptFailure = 1s;
/// A restarted registry holds reads back for longer than this, so that all can reconnect first.
constexpr Backoff kReconnecting{10ms, 250ms};
/// A connection that lasts this long was no failed attempt.
constexpr Clock::duration kSteadyConnection = 1s;
constexpr Clock::duration kFollowingWait = 60s;
/// A holder's record that is left behind goes with the next delete, so this wait can be short.
constexpr Seconds kHolderRemovalLimit{0.25};

Clock::duration silence_limit() {
  const char* setting = std::getenv("SHARDWIRE_SILENCE_LIMIT");
  const std::string_view text = setting != nullptr && *setting != '\0' ? setting : "10";
  int seconds = 0;
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), seconds);
  if (parsed.ptr != text.data() + text.size() || seconds < 2 || seconds > 86'400) {
    invalid("SHARDWIRE_SILENCE_LIMIT must be whole seconds from 2 to 86400, not '{}'", text);
  }
  return std::chrono::seconds(seconds);
}

class SessionDirectory final : public Directory, Backend::Observer {
 public:
  SessionDirectory(const std::string& address, const std::string& token)
      : address_(address),
        backend_((etcd::is_address(address) ? make_etcd_backend : make_server_backend)(
            {address, token, silence_limit()}, *this)) {}
  ~SessionDirectory() override { close(); }

  void open() {
    const Deadline deadline(std::max(kOpenLimit, 3 * silence_limit()));
    std::unique_lock lock(mutex_);
    for (std::optional<Error> slow_failure;; slow_failure = std::exchange(trouble_, {})) {
      const auto started = Clock::now();
      backend_->connect({});
      if (!deadline.try_wait(attempt_ended_, lock, [this] { return epoch_ != 0 || trouble_; })) {
        if (!slow_failure) deadline.fail_timeout("waiting for the registry at " + address_);
        throw Error(slow_failure->code(), slow_failure->what());
      }
      if (epoch_ != 0) return;
      if (trouble_->code() != ErrorCode::PeerLost || Clock::now() - started < kPromptFailure) {
        throw Error(trouble_->code(), trouble_->what());
      }
    }
  }

  void submit(Transaction transaction, Handler handler) override {
    ++requests_;
    Deferred deferred;
    const std::lock_guard lock(mutex_);
    if (stage_ == Stage::Closed) {
      deferred.fail(std::move(handler), closed_error());
      return;
    }
    enqueue(std::move(transaction), std::move(handler));
    if (stage_ == Stage::Disconnected && failures_ > 1) fail_pending(false, deferred);
  }

  std::string local_host() override {
    const std::lock_guard lock(mutex_);
    return local_host_;
  }

  [[nodiscard]] std::string address() const override { return address_; }
  [[nodiscard]] std::uint64_t requests() const override { return requests_; }

  [[nodiscard]] std::optional<Error> trouble() const override {
    const std::lock_guard lock(mutex_);
    if (!trouble_) return {};
    return Error(trouble_->code(), trouble_->what());
  }

  void follow(const std::string& key) override {
    const std::lock_guard lock(mutex_);
    if (++followed_[key].followers == 1 && stage_ == Stage::Connected) watch_key(key, {});
  }

  void unfollow(const std::string& key) override {
    const std::lock_guard lock(mutex_);
    const auto entry = followed_.find(key);
    if (entry == followed_.end() || --entry->second.followers > 0) return;
    if (stage_ == Stage::Connected) enqueue({.wait_id = *entry->second.wait_id}, {});
    followed_.erase(entry);
  }

  void when_forbidden(std::function<void(const std::vector<std::string>&)> handler) override {
    const std::lock_guard lock(mutex_);
    when_forbidden_ = std::move(handler);
  }

  void become_holder(const std::string& prefix, Bytes contact) override {
    const std::lock_guard lock(mutex_);
    if (holder_ || stage_ == Stage::Closed) return;
    const std::string name = fmt::format("{:016x}", random_id());
    holder_ = {prefix, std::string(kHolders) + name, std::string(kPresentHolders) + name};
    enqueue({.writes = {{holder_->record, std::move(contact), true}, {holder_->presence, {}}}}, {});
    if (!std::exchange(follows_tombstones_, true) && stage_ == Stage::Connected)
      await_tombstones({}, 0);
  }

  void close() override {
    remove_holder_records();
    Deferred deferred;
    std::unique_lock lock(mutex_);
    if (stage_ == Stage::Closed) return;
    const bool awaited =
        std::exchange(stage_, Stage::Closed) != Stage::Disconnected && ledger_.has_own();
    for (auto& [id, request] : std::exchange(pending_, {})) {
      deferred.fail(std::move(request.handler), closed_error());
    }
    own_requests_.clear();
    lock.unlock();
    backend_->close(awaited);
  }

 private:
  enum class Stage : std::uint8_t { Disconnected, ReadingTombstones, Connected, Closed };
  struct Request {
    std::shared_ptr<const Transaction> transaction;
    Handler handler;  ///< None once it has been told of a failure.
  };

  struct Followed {
    int followers = 0;
    /// Shared, so that a wait can tell when it is no longer wanted.
    std::shared_ptr<const std::uint64_t> wait_id = std::make_shared<std::uint64_t>(random_id());
  };

  struct Holder {
    std::string prefix;
    std::string record;
    std::string presence;
  };

  /// Callbacks that run when it is destroyed, which is after the mutex has been released.
  class Deferred : shardwire::Immovable {
   public:
    ~Deferred() {
      for (const auto& call : calls_) call();
    }
    void add(std::function<void()> call) { calls_.push_back(std::move(call)); }
    void log(LogLevel level, std::string message) {
      add([level, message = std::move(message)] { shardwire::log(level, message); });
    }
    void fail(Handler handler, const Error& error) {
      if (!handler) return;
      // Copies of an exception share their text, and other threads get a text of their own.
      add([handler = std::move(handler), code = error.code(), text = std::string(error.what())] {
        handler(Error(code, text), {});
      });
    }

   private:
    std::vector<std::function<void()>> calls_;
  };
  /// What follows a request of the directory's own. It runs with the mutex held.
  using Continuation = std::function<void(const Result&, Deferred&)>;

  static Error closed_error() { return {ErrorCode::Cancelled, "the connection was closed"}; }

  void remove_holder_records() {
    std::unique_lock lock(mutex_);
    const auto holder = std::exchange(holder_, {});
    if (!holder || stage_ != Stage::Connected) return;
    lock.unlock();
    try {
      transact({.erases = {{holder->record, false}, {holder->presence, false}}, .patient = false},
               Deadline(kHolderRemovalLimit));
    } catch (const Error& error) {
      log(LogLevel::Debug, error.what());
    }
  }

  void enqueue(Transaction transaction, Handler handler) {
    const auto shared = std::make_shared<const Transaction>(std::move(transaction));
    pending_.emplace(++last_request_, Request{shared, std::move(handler)});
    if (stage_ == Stage::Connected) backend_->send(last_request_, shared);
  }

  void request_then(Transaction transaction, Continuation then) {
    own_requests_.emplace(++last_request_, std::move(then));
    backend_->send(last_request_, std::make_shared<const Transaction>(std::move(transaction)));
  }

  void opened(const Backend::SessionInfo& session) override {
    Deferred deferred;
    const std::lock_guard lock(mutex_);
    if (stage_ == Stage::Closed) return;
    if (trouble_) deferred.log(LogLevel::Info, "back at the registry at " + address_);
    trouble_.reset();
    opened_at_ = Clock::now();
    local_host_ = session.local_host;
    if (!session.resumed) ledger_.mark_own_unconfirmed();
    if (std::exchange(epoch_, session.epoch) != session.epoch) ledger_.mark_kept_unconfirmed();
    attempt_ended_.notify_all();
    if (!session.resumed && ledger_.has_own() && when_forbidden_) may_have_missed_deletes_ = true;
    if (!may_have_missed_deletes_) {
      announce();
      return;
    }
    stage_ = Stage::ReadingTombstones;
    // A registry that has lost its contents may get its tombstones back much later.
    follows_tombstones_ = true;
    Transaction reading{.reads = {{std::string(kTombstones)}}, .urgent = true};
    if (holder_) {
      reading.reads.push_back({std::string(kTombstonesPruned), false});
      reading.reads.push_back({holder_->record, false});
      ledger_.mark_unconfirmed(holder_->record);
    }
    request_then(std::move(reading), [this](const Result& result, Deferred& later) {
      returned_at_ = result.revision;
      apply_tombstones(result.ranges.at(0).records, later);
      if (holder_ && result.ranges.size() == 3 && result.ranges[1].count != 0 &&
          result.ranges[2].count == 0) {
        drop_all_held(later);
      }
      announce();
    });
  }

  /// Tombstones were erased while nobody knew that this holder was away. Any could have been for
  /// it.
  void drop_all_held(Deferred& deferred) {
    const Record for_all{.key = std::string(kTombstones) + holder_->prefix,
                         .revision = returned_at_};
    if (const std::size_t count = apply_tombstones({&for_all, 1}, deferred).size(); count > 0) {
      deferred.log(
          LogLevel::Warning,
          fmt::format("dropped {} shard(s) that were put: this volume was away from the "
                      "registry at {} for more deletes than that remembers; put them again",
                      count, address_));
    }
  }

  void announce() {
    stage_ = Stage::Connected;
    if (holder_) note_pending_erases();
    if (Transaction all = ledger_.announcement(); !all.writes.empty() || !all.erases.empty()) {
      request_then(std::move(all), [this](const Result&, Deferred&) { ledger_.announced(); });
    }
    if (may_have_missed_deletes_) {
      // Until the announcement arrives, a delete can still overlook this process.
      request_then({.reads = {{std::string(kTombstones)}}},
                   [this](const Result& result, Deferred& later) {
                     may_have_missed_deletes_ = false;
                     returned_at_ = result.revision;
                     erase_deleted(result, later);
                   });
    }
    for (const auto& [id, request] : pending_) backend_->send(id, request.transaction);
    for (const auto& [key, followers] : followed_) watch_key(key, {});
    if (follows_tombstones_) await_tombstones({}, 0);
  }

  /// A record that was deleted while the registry was away must not be listed even for a moment.
  void note_pending_erases() {
    Transaction erasing;
    for (const auto& [id, request] : pending_) {
      if (!request.transaction->conditions.empty()) continue;
      for (const Range& range : request.transaction->erases) {
        if (range.key.starts_with(holder_->prefix)) erasing.erases.push_back(range);
      }
    }
    ledger_.note_unconfirmed(erasing, revision_);
  }

  std::vector<std::string> apply_tombstones(std::span<const Record> tombstones,
                                            Deferred& deferred) {
    std::vector<std::string> keys = ledger_.apply_tombstones(tombstones, returned_at_);
    if (!keys.empty() && when_forbidden_) {
      deferred.add([handler = when_forbidden_, keys] { handler(keys); });
    }
    return keys;
  }

  void erase_deleted(const Result& tombstones, Deferred& deferred) {
    Transaction erasing{.urgent = true};
    for (std::string& key : apply_tombstones(tombstones.ranges.at(0).records, deferred)) {
      erasing.erases.push_back({std::move(key), false});
    }
    if (!erasing.erases.empty()) enqueue(std::move(erasing), {});
  }

  void watch_key(const std::string& key, const Result& seen) {
    const std::weak_ptr<const void> followers = followed_.at(key).wait_id;
    Transaction waiting = wait_for(key, seen);
    waiting.wait_id = *followed_.at(key).wait_id;
    waiting.caller = followers;
    request_then(std::move(waiting), [this, key, followers](const Result& result, Deferred&) {
      if (!followers.expired()) watch_key(key, result);
    });
  }

  [[nodiscard]] Transaction wait_for(const std::string& key, const Result& seen) const {
    const std::uint64_t count = seen.ranges.empty() ? 0 : seen.ranges.front().count;
    return {.reads = {{key, false, seen.revision, count}}, .epoch = epoch_, .wait = kFollowingWait};
  }

  /// Urgent, so that what was deleted is gone before a registry that has restarted answers readers.
  void await_tombstones(const Result& seen, std::uint64_t read_up_to) {
    Transaction waiting = wait_for(std::string(kTombstonesRestored), seen);
    waiting.urgent = true;
    request_then(std::move(waiting), [this, read_up_to](const Result& changes, Deferred&) {
      if (changes.ranges.at(0).records.empty()) {
        await_tombstones(changes, read_up_to);
        return;
      }
      const Range added{std::string(kTombstones), true, read_up_to};
      request_then({.reads = {added}, .epoch = epoch_, .urgent = true},
                   [this, changes](const Result& tombstones, Deferred& later) {
                     erase_deleted(tombstones, later);
                     await_tombstones(changes, tombstones.revision);
                   });
    });
  }

  void answered(std::uint64_t request, std::optional<Error> error, Result result) override {
    Deferred deferred;
    std::unique_lock lock(mutex_);
    if (!error) {
      revision_ = result.revision;
      ledger_.note_reads(result);
    }
    if (const auto own = own_requests_.extract(request)) {
      if (error) {
        reconnect_later(*error, deferred);
      } else {
        own.mapped()(result, deferred);
      }
    } else if (const auto entry = pending_.extract(request)) {
      const auto& [transaction, handler] = entry.mapped();
      if (error) {
        ledger_.note_failure(*transaction);
      } else if (result.committed) {
        ledger_.note_changes(*transaction, result.revision);
      }
      lock.unlock();
      if (handler) handler(std::move(error), std::move(result));
    }
  }

  void lost(const Error& error) override {
    Deferred deferred;
    const std::lock_guard lock(mutex_);
    reconnect_later(error, deferred);
  }

  void reconnect_later(const Error& error, Deferred& deferred) {
    if (stage_ == Stage::Closed) return;
    trouble_.emplace(error.code(), error.what());
    attempt_ended_.notify_all();
    if (epoch_ == 0) return;
    if (stage_ != Stage::Disconnected && Clock::now() - opened_at_ > kSteadyConnection) {
      failures_ = 0;
      backoff_ = kReconnecting;
    }
    stage_ = Stage::Disconnected;
    own_requests_.clear();
    // The first attempt comes at once, and even requests that are not `patient` wait for it.
    const bool refused = error.code() != ErrorCode::PeerLost;
    if (++failures_ > 1 || refused) fail_pending(refused, deferred);
    if (failures_ == 2) deferred.log(LogLevel::Warning, fmt::format("{}; trying on", error.what()));
    const auto pause = checked_duration(failures_ > 1 ? backoff_.next() : Seconds{}, "a pause");
    const auto jitter = pause * static_cast<int>(random_id() % 50) / 100;
    backend_->connect(refused ? kSteadyConnection : pause - jitter);
  }

  /// Fails the requests that nobody waits for. Their changes move to the ledger, in their order.
  void fail_pending(bool on_all, Deferred& deferred) {
    bool behind_a_change = false;
    for (auto entry = pending_.begin(); entry != pending_.end();) {
      auto& [transaction, handler] = entry->second;
      const bool changes = !transaction->writes.empty() || !transaction->erases.empty();
      const bool awaited = !on_all && transaction->caller && !is_abandoned(*transaction);
      if (!awaited) deferred.fail(std::exchange(handler, nullptr), *trouble_);
      if (awaited || (changes && behind_a_change)) {
        behind_a_change = behind_a_change || changes;
        ++entry;
      } else {
        ledger_.note_unconfirmed(*transaction, revision_ + 1);
        entry = pending_.erase(entry);
      }
    }
  }

  std::string address_;
  std::atomic<std::uint64_t> requests_ = 0;

  mutable std::mutex mutex_;
  std::condition_variable_any attempt_ended_;
  Stage stage_ = Stage::Disconnected;
  std::optional<Error> trouble_;
  std::int64_t failures_ = 0;
  Backoff backoff_ = kReconnecting;
  Clock::time_point opened_at_;
  std::string local_host_;
  std::uint64_t epoch_ = 0;  ///< 0 until a registry has answered.
  std::uint64_t revision_ = 0;
  bool may_have_missed_deletes_ = false;
  bool follows_tombstones_ = false;
  std::uint64_t returned_at_ = 0;  ///< A later delete finds this process's records by itself.
  Ledger ledger_;
  std::uint64_t last_request_ = 0;
  std::map<std::uint64_t, Request> pending_;
  std::map<std::uint64_t, Continuation> own_requests_;
  std::map<std::string, Followed> followed_;
  std::function<void(const std::vector<std::string>&)> when_forbidden_;
  std::optional<Holder> holder_;

  std::unique_ptr<Backend> backend_;
};

}  // namespace

void check_address(std::string_view address) {
  if (etcd::is_address(address)) {
    etcd::parse_address(address);
  } else if (address.find("://") != std::string_view::npos) {
    fail(
        ErrorCode::Unsupported,
        "a registry's address cannot start with '{}://'; give HOST:PORT or etcd://HOST:PORT/PREFIX",
        address.substr(0, address.find("://")));
  } else {
    net::HostPort::parse(address);
  }
}

std::shared_ptr<Directory> open_directory(const std::string& address, const net::Network& network) {
  check_address(address);
  auto directory = std::make_shared<SessionDirectory>(address, network.token);
  directory->open();
  return directory;
}

}  // namespace shardwire::registry
