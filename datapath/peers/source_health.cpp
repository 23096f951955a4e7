#include "datapath/peers/source_health.hpp"

#include <utility>

#include "core/fail.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::datapath {
namespace {

SourceFailure silence_of(const PeerAddress& source, Seconds limit) {
  return {make_error(ErrorCode::Timeout, "{} was silent for {:g} s", source.label(), limit.count()),
          true};
}

}  // namespace

SourceFailure SourceHealth::mark_silent(const PeerAddress& source, Seconds limit,
                                        Answered answered) {
  add({source.id, std::move(answered)});
  return silence_of(source, limit);
}

SourceFailure SourceHealth::mark_stalled(Peer& source, Seconds limit) {
  const auto answered = std::make_shared<std::atomic<bool>>();
  add({source.address().id, answered}, false);
  source.call(wire::Verb::Ping, {},
              [answered](const net::Reply& reply) { *answered = !reply.error; });
  return silence_of(source.address(), limit);
}

void SourceHealth::add(Suspect suspect, bool clears_again) {
  const std::lock_guard lock(mutex_);
  std::erase_if(suspects_, [&](const Suspect& old) {
    if (old.volume != suspect.volume) return false;
    const bool counts = !old.answered || (!clears_again && old.is_cleared());
    if (counts && old.until > Clock::now()) suspect.answered = nullptr;
    return true;
  });
  suspects_.push_back(std::move(suspect));
}

SourceHealth::Ranks SourceHealth::suspects() {
  const std::lock_guard lock(mutex_);
  std::erase_if(suspects_, [](const Suspect& suspect) { return suspect.until < Clock::now(); });
  Ranks ranks;
  for (int rank = 0; const Suspect& suspect : suspects_) {
    if (!suspect.is_cleared()) ranks[suspect.volume] = ++rank;
  }
  return ranks;
}

int SourceHealth::rank_of(const Ranks& ranks, VolumeId volume) {
  const auto found = ranks.find(volume);
  return found != ranks.end() ? found->second : 0;
}

}  // namespace shardwire::datapath
