#include "datapath/peers/source_health.hpp"

#include <utility>

#include "core/fail.hpp"

namespace shardwire::datapath {

SourceFailure SourceHealth::mark_silent(const std::shared_ptr<Peer>& peer, Seconds limit) {
  add({peer->address().id, peer});
  peer->ping();
  return {make_error(ErrorCode::Timeout, "{} was silent for {:g} s", peer->address().label(),
                     limit.count()),
          true};
}

void SourceHealth::add(Suspect suspect) {
  const std::lock_guard lock(mutex_);
  std::erase_if(suspects_, [&](const Suspect& old) { return old.volume == suspect.volume; });
  suspects_.push_back(std::move(suspect));
}

SourceHealth::Ranks SourceHealth::suspects() {
  const std::lock_guard lock(mutex_);
  std::erase_if(suspects_, [](const Suspect& suspect) {
    const auto peer = suspect.silent.lock();
    return Clock::now() - suspect.since > std::chrono::minutes(1) ||
           (peer && peer->last_heard() > suspect.since);
  });
  Ranks ranks;
  for (int rank = 0; const Suspect& suspect : suspects_) ranks[suspect.volume] = ++rank;
  return ranks;
}

int SourceHealth::rank_of(const Ranks& ranks, VolumeId volume) {
  const auto found = ranks.find(volume);
  return found != ranks.end() ? found->second : 0;
}

}  // namespace shardwire::datapath
