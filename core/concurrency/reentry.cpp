#include "core/concurrency/reentry.hpp"

#include <pthread.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>

#include "core/concurrency/deadline.hpp"
#include "core/concurrency/thread.hpp"
#include "core/fail.hpp"
#include "core/log.hpp"

namespace shardwire {
namespace {

Inside*& innermost() {
  thread_local Inside* inside = nullptr;
  return inside;
}

void run_logging_failure(const std::function<void()>& work) {
  const InterruptScope uninterruptible([] { return false; });
  try {
    work();
  } catch (...) {
    log(LogLevel::Warning, fmt::format("closing failed: {}", current_error().what()));
  }
}

}  // namespace

/// A thread that waits from inside an activity. Only those can wait in a cycle.
class Inside::Waiter : Immovable {
 public:
  explicit Waiter(const Activity& awaited) : awaited_(awaited) {
    const std::lock_guard lock(all().mutex);
    deadlocks_ = leads_to(*this, all().waiters);
    if (!deadlocks_) all().waiters.push_back(this);
  }
  ~Waiter() {
    const std::lock_guard lock(all().mutex);
    std::erase(all().waiters, this);
  }

  [[nodiscard]] bool deadlocks() const { return deadlocks_; }

 private:
  struct All {
    std::mutex mutex;
    std::vector<const Waiter*> waiters;
  };

  static All& all() {
    // Never destroyed, since objects with static lifetime close during exit.
    static auto* const instance = new All;
    // A forked child has none of the threads that wait, or that hold the mutex.
    [[maybe_unused]] static const int fork_handler =
        ::pthread_atfork(nullptr, nullptr, [] { std::construct_at(instance); });
    return *instance;
  }

  [[nodiscard]] bool waits_for(const Waiter& other) const {
    for (const Inside* inside = other.inside_; inside != nullptr; inside = inside->outer_) {
      if (inside->activity_.is_part_of(awaited_)) return true;
    }
    return false;
  }

  [[nodiscard]] bool leads_to(const Waiter& target, std::vector<const Waiter*> others) const {
    for (std::vector<const Waiter*> reached = {this}; !reached.empty();) {
      const Waiter& from = *reached.back();
      reached.pop_back();
      if (from.waits_for(target)) return true;
      const auto next =
          std::ranges::partition(others, [&](const Waiter* to) { return !from.waits_for(*to); });
      reached.insert(reached.end(), next.begin(), next.end());
      others.erase(next.begin(), next.end());
    }
    return false;
  }

  const Activity& awaited_;
  const Inside* inside_ = innermost();
  bool deadlocks_ = false;
};

// NOLINTNEXTLINE(misc-no-recursion): a batch, its region, their endpoint, and no deeper.
bool Activity::is_part_of(const Activity& other) const {
  bool found = this == &other;
  for (const Activity* whole : wholes_) found = found || whole->is_part_of(other);
  return found;
}

void wait_or_defer(const Activity& awaited, std::function<void()> wait) {
  if (in_log_handler()) {
    run_in_background(std::move(wait));
    return;
  }
  std::optional<Inside::Waiter> waiter;
  if (Inside::any()) waiter.emplace(awaited);
  if (waiter && waiter->deadlocks()) {
    innermost()->deferred_.emplace_back(&awaited, std::move(wait));
  } else {
    wait();
  }
}

void run_in_background(std::function<void()> work) noexcept {
  // With no thread to be had, the work is never dropped either: that could destroy an object here.
  auto* const kept = new (std::nothrow) std::function<void()>(std::move(work));
  if (kept == nullptr) return;
  try {
    start_thread("shardwire-close", [kept] {
      run_logging_failure(*std::unique_ptr<std::function<void()>>(kept));
    }).detach();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the handler cannot be told.
  }
}

Inside::Inside(const Activity& activity)
    : activity_(activity), outer_(std::exchange(innermost(), this)) {}

Inside::~Inside() {
  Inside** link = &innermost();
  while (*link != this) link = &(*link)->outer_;
  *link = outer_;
  for (auto& deferred : deferred_) {
    run_logging_failure([&] { wait_or_defer(*deferred.first, std::move(deferred.second)); });
  }
}

bool Inside::any() {
  return innermost() != nullptr;
}

}  // namespace shardwire
