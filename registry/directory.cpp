#include "registry/directory.hpp"

#include <algorithm>
#include <utility>

#include "core/mailbox.hpp"

namespace shardwire::registry {
namespace {

/// Bounds how long the directory keeps a wait whose caller has given up.
constexpr std::chrono::seconds kLongestWait{30};

using Replies = Mailbox<std::pair<std::optional<Error>, Result>>;

std::shared_ptr<Replies> start(Directory& directory, Transaction transaction) {
  auto replies = std::make_shared<Replies>();
  directory.submit(std::move(transaction), [replies](std::optional<Error> error, Result result) {
    replies->push({std::move(error), std::move(result)});
  });
  return replies;
}

}  // namespace

Result Directory::transact(Transaction transaction, const Deadline& deadline) {
  auto [error, result] = start(*this, std::move(transaction))
                             ->pop(deadline, "waiting for the registry at " + address());
  if (error) throw Error(*error);
  return std::move(result);
}

void Directory::await_change(std::vector<Range> reads, const Result& seen,
                             const Deadline& deadline) {
  for (std::size_t i = 0; i < reads.size(); ++i) {
    reads[i].revision = seen.revision;
    reads[i].known_count = seen.ranges.at(i).count;
    reads[i].count_only = true;
  }
  const auto wait = std::min<Clock::duration>(deadline.remaining(), kLongestWait);
  // A failure is news too: the caller's next read reports it, or reconnects.
  start(*this, {.reads = std::move(reads), .epoch = seen.epoch, .wait = wait})->try_pop(deadline);
}

}  // namespace shardwire::registry
