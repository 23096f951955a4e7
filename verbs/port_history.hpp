#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "core/concurrency/backoff.hpp"
#include "core/concurrency/deadline.hpp"
#include "core/immovable.hpp"
#include "verbs/queues/queue_pair.hpp"

namespace shardwire::verbs {

/// What probes have shown of this process's ports, for all owners. Any thread may call it.
///
/// A failure may lie at either end. So it casts doubt on its path, and on the other paths from its
/// port only until one of those answers. A cross rail may fail because the fabric isolates its
/// rails, so it casts doubt only on the other cross rails.
class PortHistory : Immovable {
 public:
  enum class Standing : std::uint8_t {
    Trusted,
    Due,      ///< In doubt, and it is time for another probe.
    Resting,  ///< In doubt, and probed a short while ago.
  };

  [[nodiscard]] Standing standing(const Path& path);
  /// Whether to probe the path now. Of those who ask about one doubt, only the first may.
  bool claim_probe(const Path& path);
  void note_answer(const Path& path);
  /// Returns whether that is news of the path.
  bool note_failure(const Path& path);

  /// Notes that the path's port is cabled to another than its likeliest partner. Hosts are alike,
  /// so that holds for other owners too, until such a path fails or a minute has passed.
  void note_cabling(const Path& path);
  [[nodiscard]] bool is_cabled(const Path& path);

 private:
  struct Doubt {
    Clock::time_point next_probe = Clock::now();
    Backoff pauses{Seconds(1), Seconds(30)};

    void rest();
  };

  struct Cabling {
    std::string owner_port;
    Clock::time_point until;
  };

  /// Null if the path is trusted.
  Doubt* doubt_of(const Path& path);

  std::mutex mutex_;
  std::map<const Port*, Doubt> ports_;
  std::map<const Port*, Doubt> cross_rails_;
  std::map<std::pair<const Port*, Gid>, Doubt> paths_;
  std::map<const Port*, Cabling> cablings_;
};

}  // namespace shardwire::verbs
