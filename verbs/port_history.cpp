#include "verbs/port_history.hpp"

#include <chrono>

namespace shardwire::verbs {
namespace {

/// Outlasts a probe, and ends by itself in case that is given up.
constexpr std::chrono::seconds kClaimTime{3};
/// The likeliest partner may only have been down.
constexpr std::chrono::minutes kCablingTime{1};
/// For a path that nobody asks about any more.
constexpr std::chrono::hours kForgottenAfter{1};

}  // namespace

void PortHistory::Doubt::rest() {
  next_probe = Clock::now() + checked_duration(pauses.next(), "a pause");
}

// A path's own doubt comes first, so that a dead one never uses up its port's turn.
PortHistory::Doubt* PortHistory::doubt_of(const Path& path) {
  if (const auto own = paths_.find({path.port, path.remote.gid}); own != paths_.end()) {
    return &own->second;
  }
  if (const auto cross = cross_rails_.find(path.port);
      path.is_cross && cross != cross_rails_.end()) {
    return &cross->second;
  }
  const auto shared = ports_.find(path.port);
  return shared != ports_.end() ? &shared->second : nullptr;
}

PortHistory::Standing PortHistory::standing(const Path& path) {
  const std::lock_guard lock(mutex_);
  const Doubt* doubt = doubt_of(path);
  if (doubt == nullptr) return Standing::Trusted;
  return doubt->next_probe <= Clock::now() ? Standing::Due : Standing::Resting;
}

bool PortHistory::claim_probe(const Path& path) {
  const std::lock_guard lock(mutex_);
  Doubt* doubt = doubt_of(path);
  if (doubt == nullptr) return true;
  if (doubt->next_probe > Clock::now()) return false;
  doubt->next_probe = Clock::now() + kClaimTime;
  return true;
}

void PortHistory::note_answer(const Path& path) {
  const std::lock_guard lock(mutex_);
  paths_.erase({path.port, path.remote.gid});
  ports_.erase(path.port);
  if (path.is_cross) cross_rails_.erase(path.port);
}

bool PortHistory::note_failure(const Path& path) {
  const std::lock_guard lock(mutex_);
  std::erase_if(paths_, [oldest = Clock::now() - kForgottenAfter](const auto& entry) {
    return entry.second.next_probe < oldest;
  });
  if (!path.is_cross) cablings_.erase(path.port);
  const auto [own, is_news] = paths_.try_emplace({path.port, path.remote.gid});
  own->second.rest();
  if (!is_news) return false;
  // After one failure the port is due at once, since any other owner can tell which end is dead.
  const auto [shared, is_first] = (path.is_cross ? cross_rails_ : ports_).try_emplace(path.port);
  if (!is_first) shared->second.rest();
  return true;
}

void PortHistory::note_cabling(const Path& path) {
  const std::lock_guard lock(mutex_);
  Cabling& cabling = cablings_[path.port];
  if (cabling.owner_port != path.remote.name || cabling.until <= Clock::now()) {
    cabling = {.owner_port = path.remote.name, .until = Clock::now() + kCablingTime};
  }
}

bool PortHistory::is_cabled(const Path& path) {
  const std::lock_guard lock(mutex_);
  const auto found = cablings_.find(path.port);
  return found != cablings_.end() && found->second.owner_port == path.remote.name &&
         found->second.until > Clock::now();
}

}  // namespace shardwire::verbs
