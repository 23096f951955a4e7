#include <dlfcn.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <future>
#include <numeric>
#include <random>
#include <thread>

#include "core/file_descriptor.hpp"
#include "core/mapping.hpp"
#include "gpu/copy.hpp"
#include "gpu/memory.hpp"
#include "gpu/streams.hpp"
#include "tests/endpoint/allocations.hpp"
#include "tests/endpoint/two_endpoints.hpp"
#include "tests/support/gpu.hpp"
#include "tests/support/metrics.hpp"
#include "tests/support/tensors.hpp"

namespace shardwire::test {
namespace {

/// Holds the lists that `Blocks` only points to.
struct BlockLists {
  std::vector<std::int64_t> local;
  std::vector<std::int64_t> remote;
  std::vector<std::int64_t> lengths;
  std::vector<std::int64_t> local_regions{};
  std::vector<std::int64_t> remote_regions{};

  [[nodiscard]] Blocks view() const {
    return {local, remote, lengths, local_regions, remote_regions};
  }

  [[nodiscard]] std::vector<StridedCopy> copies(bool write) const {
    std::vector<StridedCopy> all;
    all.reserve(local.size());
    for (std::size_t i = 0; i < local.size(); ++i) {
      all.push_back({write ? local[i] : remote[i], write ? remote[i] : local[i], lengths[i]});
    }
    return all;
  }
};

/// `count` blocks of up to `most` bytes, in another order at each end.
BlockLists scattered(std::size_t count, std::int64_t most, std::mt19937& random) {
  BlockLists lists;
  for (auto* offsets : {&lists.local, &lists.remote}) {
    for (std::int64_t offset = 0; offset + most <= kSize; offset += most)
      offsets->push_back(offset);
    std::ranges::shuffle(*offsets, random);
    offsets->resize(count);
  }
  while (lists.lengths.size() < count) {
    lists.lengths.push_back(std::uniform_int_distribution<std::int64_t>(0, most)(random));
  }
  return lists;
}

Completion next_completion(Queue& queue) {
  Completion completion;
  EXPECT_EQ(queue.poll({&completion, 1}, kLong), 1);
  return completion;
}

/// Takes connections at a loopback address, and never answers them.
FileDescriptor listen_in_silence(const std::string& address) {
  FileDescriptor listener(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int yes = 1;
  const sockaddr_in place{.sin_family = AF_INET,
                          .sin_port = htons(std::stoi(address.substr(address.rfind(':') + 1))),
                          .sin_addr = {htonl(INADDR_LOOPBACK)}};
  EXPECT_EQ(::setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes), 0);
  EXPECT_EQ(::bind(listener.get(), reinterpret_cast<const sockaddr*>(&place), sizeof place), 0);
  EXPECT_EQ(::listen(listener.get(), 8), 0);
  return listener;
}

/// `work` outlives the stream's run of it.
void launch_on(void* stream, std::function<void()>& work) {
  const auto launch = reinterpret_cast<int (*)(void*, void (*)(void*), void*)>(
      ::dlsym(load_driver(), "cuLaunchHostFunc"));
  const auto run = [](void* given) { (*static_cast<std::function<void()>*>(given))(); };
  EXPECT_EQ(launch(stream, run, &work), 0);
}

class OneQueue : public TwoEndpoints {
 public:
  void SetUp() override {
    TwoEndpoints::SetUp();
    if (!IsSkipped()) queue = user->prepare_queue({*local}, {*remote});
  }

  const BlockLists everything{{0}, {0}, {kSize}};
  const BlockLists one_page{{0}, {0}, {4 * kKiB}};
  std::optional<Queue> queue;
};

TEST_P(OneQueue, EachPostMovesItsOwnBlocks) {
  EXPECT_EQ(queue->transport(), GetParam());
  std::mt19937 random(1);
  std::int64_t read_bytes = 0;
  for (const auto& [count, most] : std::vector<std::pair<std::size_t, std::int64_t>>{
           {1, kSize}, {64, 32 * kKiB}, {3, 600'001}, {1500, 333}, {0, kSize}}) {
    for (const bool write : {false, true}) {
      const BlockLists lists = scattered(count, most, random);
      Bytes& source = write ? ours : theirs;
      Bytes& destination = write ? theirs : ours;
      fill_random(source);
      const Bytes expected = after(lists.copies(write), source, destination);
      write ? queue->write(lists.view()) : queue->read(lists.view());
      queue->wait();
      ASSERT_TRUE(destination == expected) << count << " blocks of up to " << most;
      if (!write) read_bytes += std::reduce(lists.lengths.begin(), lists.lengths.end());
    }
  }
  const Labels reads = {{"call", "read"}, {"transport", GetParam()}};
  EXPECT_EQ(series(user->metrics(), "useful_bytes", reads).value, read_bytes);
}

TEST_P(OneQueue, APostSpansRegionsAndOneThatIsClosedFailsOnlyItsPosts) {
  std::vector<Region> owned;
  std::vector<Region> locals;
  std::vector<RemoteRegion> remotes;
  for (std::int64_t i = 0; i < 3; ++i) {
    owned.push_back(owner->register_memory(&theirs[i * 1000], 1000, {.writable = true}));
    locals.push_back(user->register_memory(&ours[i * 1000], 1000));
    remotes.push_back(user->import_region(owned.back().descriptor()));
  }
  queue = user->prepare_queue(locals, remotes);
  const BlockLists lists{{1, 2, 3}, {10, 20, 30}, {100}, {2, 0, 1}, {1}};
  const Bytes expected =
      after({{1010, 2001, 100}, {1020, 2, 100}, {1030, 1003, 100}}, theirs, ours);
  queue->read(lists.view());
  queue->wait();
  EXPECT_TRUE(ours == expected);

  owned[1].close();
  const BlockLists spanning{{0, 0}, {0, 0}, {8}, {0, 1}, {0, 1}};
  for (const bool write : {false, true}) {
    write ? queue->write(spanning.view(), "stale") : queue->read(lists.view(), "stale");
    EXPECT_TRUE(fails_with(kStale, {}, [&] { queue->wait(); }));
  }
  queue->write(BlockLists{{0}, {0}, {8}, {0}, {2}}.view(), "open");
  queue->wait();
  EXPECT_TRUE(std::equal(ours.data(), &ours[8], &theirs[2000]));
  EXPECT_TRUE(std::equal(&theirs[1000], &theirs[2000], &original[1000]));
  EXPECT_EQ(owner->notifications(), (std::vector<Notification>{{user->address(), "open"}}));
}

TEST_P(OneQueue, CompletionsAndNotificationsKeepTheOrderOfPosts) {
  queue = user->prepare_queue({*local}, {*remote}, {.depth = 5});
  const Bytes sent = ours;
  constexpr std::int64_t kPosts = 16;
  constexpr std::int64_t kEach = kSize / kPosts;
  std::vector<Notification> expected;
  std::uint64_t taken = 0;
  for (std::int64_t i = 0; i < kPosts; ++i) {
    const BlockLists lists{{i * kEach}, {i * kEach}, {kEach}};
    if (i >= 5) {
      EXPECT_TRUE(fails_with(ErrorCode::LimitExceeded, {"depth"}, [&] { queue->read({}); }));
      const Completion completion = next_completion(*queue);
      EXPECT_EQ(completion.post, ++taken);
      EXPECT_FALSE(completion.error);
    }
    const std::string& message =
        expected.emplace_back(user->address(), std::string(i, '\0')).message;
    EXPECT_EQ(i % 2 == 0 ? queue->write(lists.view(), message) : queue->read(lists.view(), message),
              i + 1);
  }
  queue->wait();
  EXPECT_EQ(owner->notifications(), expected);
  EXPECT_TRUE(theirs ==
              after({{0, 0, kEach, {{kPosts / 2, 2 * kEach, 2 * kEach}}}}, sent, original));
  EXPECT_TRUE(ours == theirs);
}

TEST_P(OneQueue, AnEventLoopDrivesItAndTheNotificationFollowsTheData) {
  const int fd = queue->fd();
  for (const BlockLists* lists : {&everything, &one_page, &everything}) {
    fill_random(ours);
    queue->write(lists->view(), "done");
    std::thread notified([&] {
      EXPECT_EQ(owner->notifications(kLong).size(), 1);
      EXPECT_TRUE(std::equal(ours.begin(), ours.begin() + lists->lengths[0], theirs.begin()));
    });
    Completion completion;
    while (readable(fd, 60'000) && queue->poll({&completion, 1}) == 0) {
    }
    notified.join();
    EXPECT_NE(completion.post, 0);
    EXPECT_FALSE(completion.error);
  }
  // A wake-up may come after its work was done, but it does not stay.
  int wake_ups = 0;
  for (; wake_ups < 5 && readable(fd, 20); ++wake_ups) queue->poll({});
  EXPECT_LT(wake_ups, 5);
}

TEST_P(OneQueue, PostingAndPollingAllocateNothing) {
  if (!allocations_of_this_thread()) GTEST_SKIP() << "a sanitizer has replaced operator new";
  std::mt19937 random(2);
  const std::array all = {one_page, everything, scattered(1024, 2 * kKiB, random)};
  const std::string message(200, 'm');
  std::size_t posted = 0;
  const auto allocations_in_a_round = [&] {
    const std::uint64_t before = *allocations_of_this_thread();
    for (const BlockLists& lists : all) {
      queue->read(lists.view(), message);
      queue->read(lists.view());
      queue->wait();
      queue->write(lists.view(), message);
      for (Completion completion; queue->poll({&completion, 1}) == 0;) std::this_thread::yield();
      posted += 2;
    }
    return *allocations_of_this_thread() - before;
  };
  for (const Seconds spin : {Seconds(0), Seconds(1e-4)}) {
    Endpoint endpoint = make_endpoint("rxe1", {.spin = spin});
    const std::uint64_t at_first = *allocations_of_this_thread();
    queue = endpoint.prepare_queue({endpoint.register_memory(ours.data(), kSize)}, {*remote});
    if (spin > Seconds(0)) static_cast<void>(queue->fd());
    ASSERT_GT(*allocations_of_this_thread(), at_first);
    // Over verbs the first posts import regions, open queue pairs and grow their lists.
    int rounds_left = GetParam() == "verbs" ? 20 : 1;
    while (rounds_left > 0 && allocations_in_a_round() > 0) --rounds_left;
    EXPECT_GT(rounds_left, 0);
  }
  EXPECT_EQ(owner->notifications().size(), posted);
}

TEST_P(OneQueue, ShortNotificationsNeedNoControlMessage) {
  const auto post_some = [&] {
    for (const BlockLists* lists : {&one_page, &everything, &one_page}) {
      queue->read(lists->view(), "read");
      queue->wait();
      queue->write(lists->view(), "written");
      queue->write({}, "");
      queue->wait();
      EXPECT_EQ(owner->notifications(), (std::vector<Notification>{{user->address(), "read"},
                                                                   {user->address(), "written"},
                                                                   {user->address(), ""}}));
    }
  };
  post_some();
  const std::uint64_t before = user->counters().at("control_messages");
  post_some();
  EXPECT_EQ(user->counters().at("control_messages"), before);
}

TEST_P(OneQueue, LongAndShortNotificationsKeepTheirOrder) {
  std::mt19937 random(4);
  std::vector<Notification> expected;
  for (int post = 1; post <= 200; ++post) {
    std::string message = std::to_string(post);
    message.resize(random() % 4 == 0 ? 450 + (random() % 100) : 8);
    queue->read(random() % 2 == 0 ? one_page.view() : Blocks{}, message);
    expected.push_back({user->address(), message});
    if (post % 50 == 0 || random() % 8 == 0) queue->wait();
  }
  EXPECT_EQ(owner->notifications(), expected);
}

TEST_P(OneQueue, AnOwnerThatTakesNoNotificationsRefusesMoreAndLosesNone) {
  constexpr std::int64_t kRoom = 400'000;
  Endpoint idle = make_endpoint("rxe0", {.notification_bytes = kRoom});
  const Region target = idle.register_memory(theirs.data(), kSize);
  queue = user->prepare_queue({*local}, {user->import_region(target.descriptor())});
  const std::string message(400, 'm');
  const BlockLists word{{0}, {0}, {8}};
  std::int64_t successes = 0;
  EXPECT_TRUE(fails_with(ErrorCode::LimitExceeded, {"no room"}, [&] {
    for (; successes < kRoom / 100; ++successes) {
      queue->read(word.view(), message);
      queue->wait();
    }
  }));
  EXPECT_EQ(successes, kRoom / (std::ssize(message) + 128));
  EXPECT_EQ(idle.notifications().size(), successes);

  // The same with many posts in progress.
  successes = 0;
  for (int round = 0; round < 16; ++round) {
    for (int post = 0; post < 64; ++post) queue->read({}, message);
    for (int post = 0; post < 64; ++post) successes += next_completion(*queue).error ? 0 : 1;
  }
  EXPECT_EQ(successes, kRoom / (std::ssize(message) + 128));
  EXPECT_EQ(idle.notifications().size(), successes);
  queue->read(word.view(), message);
  queue->wait();
  EXPECT_EQ(idle.notifications().size(), 1);
}

TEST_P(OneQueue, BadBlocksAreRefusedAndNothingIsPosted) {
  for (const BlockLists& lists : std::vector<BlockLists>{{{1}, {0}, {kSize}},
                                                         {{0}, {1}, {kSize}},
                                                         {{-1}, {0}, {1}},
                                                         {{0}, {0}, {-1}},
                                                         {{0}, {INT64_MAX}, {2}},
                                                         {{0, 9}, {0, 9}, {10}},
                                                         {{0, 9}, {0}, {1}},
                                                         {{0}, {0}, {}},
                                                         {{0}, {0}, {1, 1}},
                                                         {{0}, {0}, {1}, {1}},
                                                         {{0}, {0}, {1}, {}, {-1}}}) {
    EXPECT_TRUE(fails_with(kRefused, {}, [&] { queue->read(lists.view(), "bad"); }));
    EXPECT_TRUE(fails_with(kRefused, {}, [&] { queue->write(lists.view(), "bad"); }));
  }
  EXPECT_EQ(queue->read({}), 1);
  EXPECT_TRUE(fails_with(kRefused, {"depth"},
                         [&] { user->prepare_queue({*local}, {*remote}, {.depth = 0}); }));
  EXPECT_TRUE(fails_with(kRefused, {"needs"}, [&] { user->prepare_queue({*local}, {}); }));
  EXPECT_TRUE(
      fails_with(kRefused, {"another"}, [&] { user->prepare_queue({*region}, {*remote}); }));
  const Region half = owner->register_memory(theirs.data(), kSize / 2, {.writable = true});
  const Region sealed = owner->register_memory(theirs.data(), kSize);
  queue = user->prepare_queue(
      {*local, user->register_memory(static_cast<const void*>(ours.data()), kSize)},
      {*remote, user->import_region(half.descriptor()), user->import_region(sealed.descriptor())});
  EXPECT_TRUE(fails_with(kRefused, {"twice"}, [&] {
    queue->write(BlockLists{{0, 50}, {0, 9}, {10}, {}, {0, 1}}.view());
  }));
  EXPECT_TRUE(fails_with(kRefused, {"read-only"},
                         [&] { queue->write(BlockLists{{0}, {0}, {1}, {}, {2}}.view()); }));
  EXPECT_TRUE(fails_with(kRefused, {"read-only"},
                         [&] { queue->read(BlockLists{{0}, {0}, {1}, {1}}.view()); }));
  expect_intact_and_serving();
}

TEST_P(OneQueue, TheOwnerChecksRightsAndBoundsWhateverTheDescriptorSays) {
  const Region half = owner->register_memory(theirs.data(), kSize / 2, {.writable = true});
  const Region sealed = owner->register_memory(theirs.data(), kSize);
  queue = user->prepare_queue({*local}, {altered(half, [](auto& d) { d.size *= 2; })});
  queue->write(everything.view(), "bad");
  queue->read(everything.view(), "bad");
  for (int post = 0; post < 2; ++post) {
    EXPECT_TRUE(fails_with(kRefused, {"outside"}, [&] { queue->wait(); }));
  }
  queue = user->prepare_queue({*local}, {altered(sealed, [](auto& d) { d.writable = true; })});
  queue->write(everything.view(), "bad");
  EXPECT_TRUE(fails_with(kRefused, {"read-only", owner->address()}, [&] { queue->wait(); }));
  expect_intact_and_serving();
}

TEST_P(OneQueue, AFullQueueOfNotificationsFailsThePostAfterItsData) {
  Endpoint small = make_endpoint("rxe0", {.notification_bytes = 200});
  const Region target = small.register_memory(theirs.data(), kSize, {.writable = true});
  queue = user->prepare_queue({*local}, {user->import_region(target.descriptor())});
  queue->write({}, "1");
  queue->write(everything.view(), "2");
  EXPECT_FALSE(next_completion(*queue).error);
  const Error error = next_completion(*queue).error.value();
  EXPECT_EQ(error.code(), ErrorCode::LimitExceeded);
  EXPECT_TRUE(error.partial() && theirs == ours);
  EXPECT_EQ(small.notifications().size(), 1);
}

TEST_P(OneQueue, NothingWritesToARegionOnceItIsClosedEvenIfTheWriterNeverPolls) {
  for (int post = 0; post < 16; ++post) queue->write(everything.view(), "done");
  EXPECT_FALSE(next_completion(*queue).error);
  region->close();
  std::ranges::copy(original, theirs.begin());
  std::size_t successes = 1;
  for (int post = 1; post < 16; ++post) successes += next_completion(*queue).error ? 0 : 1;
  queue->write(everything.view(), "late");
  EXPECT_TRUE(fails_with(kStale, {}, [&] { queue->wait(); }));
  EXPECT_TRUE(theirs == original);
  EXPECT_EQ(owner->notifications().size(), successes);
}

TEST_P(OneQueue, AReadThatOutlastsItsRegionFailsOrHasTheRightBytes) {
  for (int post = 0; post < 16; ++post) queue->read(everything.view());
  region->close();
  std::ranges::fill(theirs, 0);
  for (int post = 1; post < 16; ++post) next_completion(*queue);
  EXPECT_TRUE(next_completion(*queue).error || ours == original);
}

TEST_P(OneQueue, CancelledPostsHaveStoppedAndNotifyOnlyIfTheySucceeded) {
  for (int round = 0; round < 12; ++round) {
    const bool write = round % 2 == 0;
    Bytes& destination = write ? theirs : ours;
    fill_random(destination);
    const Bytes before = destination;
    for (int post = 0; post < 4; ++post) {
      write ? queue->write(everything.view(), "done") : queue->read(everything.view(), "done");
    }
    queue->poll({}, Seconds(round * round * 1e-5));
    queue->cancel();
    const Bytes at_cancel = destination;
    std::array<Completion, 4> completions;
    ASSERT_EQ(queue->poll(completions), 4);
    std::size_t successes = 0;
    std::size_t unsure = 0;
    bool touched = false;
    for (const auto& [post, error] : completions) {
      // A queue pair that drains too slowly is torn down, with whatever SENDs were on it.
      const bool cut_off = GetParam() == "verbs" && error && error->code() == ErrorCode::PeerLost &&
                           std::strstr(error->what(), "may have the notification") != nullptr;
      EXPECT_TRUE(!error || error->code() == ErrorCode::Cancelled || cut_off) << error->what();
      unsure += cut_off ? 1 : 0;
      successes += error ? 0 : 1;
      touched = touched || !error || error->partial();
    }
    EXPECT_TRUE(touched || destination == before);
    queue->write({}, "last");
    queue->wait();
    const std::size_t notified = owner->notifications().size();
    EXPECT_GE(notified, successes + 1);
    EXPECT_LE(notified, successes + unsure + 1);
    EXPECT_TRUE(destination == at_cancel);
  }
}

TEST_P(OneQueue, ClosingALocalRegionEndsThePostsOfAThreadThatWaits) {
  std::thread poster([&] {
    try {
      for (queue->read({}, "started");; queue->wait()) queue->read(everything.view());
    } catch (const Error& error) {
      EXPECT_TRUE(error.code() == ErrorCode::Cancelled || error.code() == kRefused) << error.what();
    }
  });
  EXPECT_EQ(owner->notifications(kLong).size(), 1);
  local->close();
  std::ranges::fill(ours, 7);
  poster.join();
  EXPECT_TRUE(ours == Bytes(kSize, 7));
  EXPECT_TRUE(fails_with(kRefused, {"closed"}, [&] { queue->read({}); }));
}

TEST_P(OneQueue, AnOwnerThatHasGoneIsReported) {
  owner->close();
  EXPECT_TRUE(fails_with(ErrorCode::PeerLost, {owner->address()}, [&] {
    queue->write({}, "anyone?");
    queue->wait();
  }));
  EXPECT_TRUE(fails_with(ErrorCode::PeerLost, {owner->address()}, [&] {
    queue->read({}, "anyone?");
    queue->wait();
  }));
}

TEST_P(OneQueue, CancellingStopsAPostThatIsConnecting) {
  const std::string address = owner->address();
  owner->close();
  const FileDescriptor listener = listen_in_silence(address);
  ASSERT_FALSE(HasFailure());
  std::thread canceller([&] {
    EXPECT_TRUE(readable(listener.get(), 60'000));
    queue->cancel();
  });
  // The first posts only find that the old connection has gone.
  std::optional<ErrorCode> last;
  do {
    try {
      queue->write(one_page.view());
      queue->wait();
    } catch (const Error& error) {
      last = error.code();
    }
  } while (last == ErrorCode::PeerLost && !readable(listener.get(), 0));
  canceller.join();
  EXPECT_EQ(last, ErrorCode::Cancelled);
}

TEST_P(OneQueue, APostOfPinnedMemoryWaitsForEarlierWorkOnItsStreamAndNoLater) {
  if (!built_with_gpu()) GTEST_SKIP() << "this build has no GPU support";
  load_driver();
  const auto pages = Mapping::anonymous(kSize);
  const gpu::PinnedPages pinned(Device::cuda(), pages->data(), kSize);
  queue = user->prepare_queue({user->register_memory(pages->data(), kSize)}, {*remote},
                              {.timeout = Seconds(20)});
  std::promise<void> posted;
  std::promise<void> ended;
  std::function<void()> earlier = [&, gate = posted.get_future().share()] {
    gate.wait_for(kLong);
    std::memcpy(pages->data(), ours.data(), kSize);
  };
  std::function<void()> later = [gate = ended.get_future().share()] { gate.wait_for(kLong); };
  gpu::run_on_own_stream(Device::cuda(), [&](void* stream) {
    launch_on(stream, earlier);
    queue->write(everything.view(), {}, {{Device::cuda(), stream}});
    launch_on(stream, later);
    posted.set_value();
    EXPECT_NO_THROW(queue->wait());
    ended.set_value();
  });
  EXPECT_TRUE(theirs == ours);
  user->close();
}

TEST_P(OneQueue, BlocksMoveToAndFromAGpu) {
  if (!built_with_gpu()) GTEST_SKIP() << "this build has no GPU support";
  const TensorView near = blank_tensor({kSize / 4}, Storage::Gpu);
  gpu::copy_bytes(Device::cuda(), near.data, ours.data(), kSize);
  queue = user->prepare_queue({user->register_memory(near.data, kSize)}, {*remote});
  std::mt19937 random(3);
  const BlockLists lists = scattered(20, 32 * kKiB, random);
  const Bytes on_gpu = after(lists.copies(false), theirs, ours);
  queue->read(lists.view(), "read");
  queue->wait();
  queue->write(everything.view(), "written");
  queue->wait();
  EXPECT_TRUE(theirs == on_gpu);
  EXPECT_EQ(owner->notifications().size(), 2);
  user->close();
}

INSTANTIATE_TEST_SUITE_P(Over, OneQueue, ::testing::Values("local", "tcp", "verbs"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace shardwire::test
