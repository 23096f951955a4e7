#pragma once

#include <poll.h>

#include <memory>
#include <optional>

#include "endpoint/queue/cancels.hpp"
#include "endpoint/queue/posts.hpp"
#include "endpoint/queue/wake_up.hpp"

namespace shardwire::endpoint {

/// What a carrier works on. All of it outlives the carrier.
struct QueueParts {
  std::shared_ptr<EndpointCore> endpoint;
  Seconds timeout;
  QueueRegions regions;
  Posts posts;
  CallTracker calls{"queue"};  ///< Of the calls that wait for the peer to connect.
  Cancels cancels{};
  std::shared_ptr<WakeUp> wake_up = std::make_shared<WakeUp>();
};

/// Moves a queue's posts, and ends them in order. One thread at a time calls it. It is destroyed
/// only when no post is in progress.
class Carrier : Immovable {
 public:
  virtual ~Carrier() = default;

  /// Before a post is added. It may connect, and then throws if it cannot.
  virtual void prepare() {}
  /// The newest post has been added.
  virtual void start() = 0;
  /// Does what needs no waiting, and says whether there was any.
  virtual bool advance() = 0;
  /// Makes all posts end soon, as well as those that are added until they have.
  virtual void stop() = 0;
  /// After `stop`: ends the posts that wait only for the peer to confirm.
  virtual void abandon() = 0;
  /// What to sleep on besides the wake-up, which may be no file. None if `advance` has work.
  virtual std::optional<pollfd> before_sleep() = 0;
};

/// For host memory on `local` and `tcp`: the owner's thread answers on a stream. It connects.
std::unique_ptr<Carrier> carry_on_stream(QueueParts& queue, bool shared_memory,
                                         const Deadline& deadline);
/// For the rest: jobs on the channel of a `one_sided` transport, if there is one and it can do
/// them, else a batch for each post.
std::unique_ptr<Carrier> carry_on_channel(QueueParts& queue, transport::Transport* one_sided);

inline Error cancelled_post_error(bool partial) {
  return {ErrorCode::Cancelled, "the post was cancelled, or one before it timed out", partial};
}

}  // namespace shardwire::endpoint
