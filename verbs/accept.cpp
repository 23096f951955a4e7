#include "verbs/accept.hpp"

#include <chrono>
#include <memory>
#include <utility>
#include <vector>

#include "core/fail.hpp"
#include "verbs/handshake/pairing.hpp"
#include "verbs/queues/queue_pair.hpp"

namespace shardwire::verbs {
namespace {

// The reader offers only paths that it can route. Where the way back is missing all the same, the
// kernel takes a second to say so, and that must not add up.
constexpr std::chrono::milliseconds kTimeForFailures{500};

QueuePair serve(const Path& path, const QueueEnd& reader) {
  if (!compatible(path.local, path.remote)) {
    fail(ErrorCode::Unsupported, "{} cannot talk to {}", format_address(path.local),
         format_address(path.remote));
  }
  QueuePair pair = QueuePair::for_owner(*path.port, reader.reads_in_flight);
  pair.connect(path, reader);
  return pair;
}

}  // namespace

transport::Accepted accept_reader(const Hardware& hardware, const RegionKeys& probe,
                                  const Offer& offer) {
  Answer answer{.owner = probe.owner, .ports = hardware.addresses(), .probe = probe};
  auto pairs = std::make_shared<std::vector<QueuePair>>();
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
      reply.owner = pairs->emplace_back(serve(path, request.reader)).end();
    } catch (const Error& error) {
      reply.refusal = error.what();
      time_lost += Clock::now() - start;
    }
  }
  return {.answer = encode(answer), .state = std::move(pairs)};
}

}  // namespace shardwire::verbs
