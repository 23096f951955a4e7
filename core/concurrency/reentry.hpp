// Closing waits for calls, and a call's callback may close. This keeps that from deadlocking.
#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "core/immovable.hpp"

namespace shardwire {

/// Something that threads work inside, and whose end others wait for: an object's calls, or a task.
class Activity : public Immovable {
 public:
  /// Waiting for `whole` waits for this too. `whole` must outlive it.
  void add_to(const Activity& whole) { wholes_.push_back(&whole); }
  [[nodiscard]] bool is_part_of(const Activity& other) const;

 private:
  std::vector<const Activity*> wholes_;
};

/// Runs `wait`, which waits until no thread is inside `awaited` and keeps it alive.
///
/// If that would be a wait for this very thread, directly or through others that wait here, it
/// runs once this thread has left. From the log handler it runs in the background.
void wait_or_defer(const Activity& awaited, std::function<void()> wait);

/// For a wait that the log handler asks for: that runs on any thread, and inside any lock.
void run_in_background(std::function<void()> work) noexcept;

/// Marks this thread as inside an activity. Its end runs the waits that were deferred, so it must
/// outlive whatever those wait for.
class Inside : Immovable {
 public:
  explicit Inside(const Activity& activity);
  ~Inside();

  /// Whether this thread is inside any.
  static bool any();

 private:
  friend void wait_or_defer(const Activity& awaited, std::function<void()> wait);
  class Waiter;

  const Activity& activity_;
  Inside* outer_;
  std::vector<std::pair<const Activity*, std::function<void()>>> deferred_;
};

}  // namespace shardwire
