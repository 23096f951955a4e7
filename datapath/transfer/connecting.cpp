#include "datapath/transfer/connecting.hpp"

#include <algorithm>
#include <atomic>
#include <map>
#include <stop_token>
#include <thread>

#include "core/concurrency/release_signal.hpp"
#include "core/concurrency/thread.hpp"

namespace shardwire::datapath {
namespace {

constexpr std::size_t kMostThreads = 64;

}  // namespace

std::vector<std::exception_ptr> bind_side_by_side(std::span<PeerBatch* const> batches,
                                                  Seconds limit, const Deadline& deadline) {
  // An owner's batches share a link, so a second thread would only repeat a probe that failed.
  std::map<VolumeId, std::vector<std::size_t>> by_owner;
  for (std::size_t i = 0; i < batches.size(); ++i) {
    if (batches[i]->needs_owner()) by_owner[batches[i]->owner().id].push_back(i);
  }
  std::vector<std::vector<std::size_t>> owners;
  owners.reserve(by_owner.size());
  for (auto& [owner, numbers] : by_owner) owners.push_back(std::move(numbers));

  std::vector<std::exception_ptr> failures(batches.size());
  std::atomic<std::size_t> next = 0;
  const auto work = [&](const Deadline& end) {
    for (std::size_t owner = next++; owner < owners.size(); owner = next++) {
      for (const std::size_t i : owners[owner]) {
        failures[i] = attempt([&] {
          end.check("connecting");
          batches[i]->bind(end.within(limit));
        });
        if (failures[i]) break;
      }
    }
  };
  if (owners.size() < 2) {
    work(deadline);
    return failures;
  }

  std::stop_source stop;
  const Deadline stoppable = deadline.stopped_by(stop.get_token());
  std::vector<std::thread> threads;
  threads.reserve(kMostThreads);
  const Hold until_joined = on_release([&] {
    stop.request_stop();
    for (std::thread& thread : threads) thread.join();
  });
  const ReleaseSignal working;
  // Short of threads, it goes on with those it has.
  attempt([&] {
    while (threads.size() < std::min(owners.size(), kMostThreads) && next < owners.size()) {
      threads.push_back(start_thread("shardwire-dial", [&, hold = working.hold()]() mutable {
        work(stoppable);
        hold.reset();
      }));
    }
  });
  // They all end at the deadline, and their errors say whom they were waiting for.
  if (!working.try_wait(deadline)) working.wait_uninterruptibly();
  return failures;
}

}  // namespace shardwire::datapath
