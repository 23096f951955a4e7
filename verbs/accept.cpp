#include "verbs/accept.hpp"

#include <algorithm>
#include <chrono>
#include <map>

#include "core/fail.hpp"
#include "core/random.hpp"
#include "verbs/handshake/pairing.hpp"
#include "verbs/queues/queue_pair.hpp"

namespace shardwire::verbs {
namespace {

// The reader offers only paths that it can route. Where the way back is missing all the same, the
// kernel takes a second to say so, and that must not add up.
constexpr std::chrono::milliseconds kTimeForFailures{500};

}  // namespace

Hold Acceptor::serve(const Path& path, const QueueEnd& reader, bool takes_messages,
                     QueueReply& reply) {
  if (!compatible(path.local, path.remote)) {
    fail(ErrorCode::Unsupported, "{} cannot talk to {}", format_address(path.local),
         format_address(path.remote));
  }
  if (takes_messages) {
    const auto receiver = Receiver::create(*poller_, *receivers_, *hardware_, path, reader);
    reply = {.owner = receiver->end(), .takes_messages = true};
    return receiver;
  }
  const auto pair =
      std::make_shared<QueuePair>(QueuePair::for_owner(*path.port, reader.reads_in_flight));
  pair->connect(path, reader);
  reply.owner = pair->end();
  return pair;
}

/// The owner's end of a channel.
struct Acceptor::Served {
  std::uint64_t channel = random_id();
  std::mutex mutex;
  std::map<std::uint32_t, Hold> pairs;  ///< By the reader's id.
};

std::shared_ptr<Acceptor::Served> Acceptor::find_or_add(std::uint64_t channel) {
  std::shared_ptr<Served> served;
  if (channel == 0) {
    served = std::shared_ptr<Served>(new Served, [this](Served* ended) {
      const std::unique_ptr<Served> deleted(ended);
      const std::lock_guard lock(mutex_);
      channels_.erase(ended->channel);
    });
  }
  const std::lock_guard lock(mutex_);
  if (served) {
    channels_[served->channel] = served;
  } else if (const auto found = channels_.find(channel); found != channels_.end()) {
    served = found->second.lock();
  }
  // A late offer for a channel that was replaced must not replace its successor.
  if (!served) fail(ErrorCode::PeerLost, "an RDMA offer is for a channel that has ended");
  return served;
}

transport::Accepted Acceptor::accept(const Offer& offer) {
  const Hardware& hardware = *hardware_;
  const std::shared_ptr<Served> served = find_or_add(offer.channel);
  const std::lock_guard lock(served->mutex);
  std::erase_if(served->pairs,
                [&](const auto& pair) { return std::ranges::count(offer.keep, pair.first) == 0; });
  Answer answer{.owner = probe_.owner,
                .ports = hardware.addresses(),
                .probe = probe_,
                .channel = served->channel};
  // A reader sends messages only on its first lane.
  const bool takes_messages = offer.keep.empty() && receivers_->is_open();
  Clock::duration time_lost{};
  for (const QueueRequest& request : offer.queues) {
    if (request.owner_port >= hardware.ports.size()) {
      invalid("an RDMA offer names port {} of {}", request.owner_port, hardware.ports.size());
    }
    QueueReply& reply = answer.queues.emplace_back();
    if (time_lost > kTimeForFailures) {
      reply.refusal = "other paths took too long to fail";
      continue;
    }
    const auto start = Clock::now();
    try {
      const Path path{.port = &hardware.ports[request.owner_port],
                      .local = answer.ports[request.owner_port],
                      .remote = request.reader_port};
      served->pairs.insert_or_assign(request.id,
                                     serve(path, request.reader, takes_messages, reply));
    } catch (const Error& error) {
      reply.refusal = error.what();
      time_lost += Clock::now() - start;
    }
  }
  for (const KeyRequest& request : offer.keys)
    answer.keys.push_back(gpu_direct_->serve_keys(request));
  return {.answer = encode(answer), .state = served};
}

}  // namespace shardwire::verbs
