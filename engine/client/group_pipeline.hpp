#pragma once

#include <functional>
#include <span>

#include "core/concurrency/deadline.hpp"
#include "shardwire/client.hpp"

namespace shardwire::engine {

/// A read that calls `proven` with the number of targets that are complete, at least at the end of
/// each group.
using GroupedRead = std::function<Report(const std::function<void(std::size_t)>& proven,
                                         const ReadOptions&, const Deadline&)>;

/// Runs `read` on another thread, and `unload` for each group on this one, since a framework keeps
/// its state by thread. The read is never more than one group ahead. `ends` are those of the
/// groups.
Report read_in_groups(std::span<const std::size_t> ends, const GroupedRead& read,
                      const std::function<void(std::size_t group)>& unload,
                      const ReadOptions& options, const Deadline& deadline);

}  // namespace shardwire::engine
