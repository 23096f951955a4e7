// How reads end when the device, the link or the caller interferes.
#include <chrono>
#include <thread>

#include "core/limits.hpp"
#include "tests/verbs/on_double.hpp"

namespace shardwire::test {

std::optional<Cable> prepare_cable() {
  nic::install({nic::roce_device("mlx5_0", 1), nic::roce_device("mlx5_1", 2)});
  return Cable{.reader = {"mlx5_0:qps=1"}, .owner = {"mlx5_1"}};
}

void check_aftermath() {
  EXPECT_EQ(nic::census().violations, std::vector<std::string>());
  EXPECT_EQ(nic::census().objects, 0);
}

namespace {

using std::chrono::milliseconds;

class VerbsFaults : public OnDouble {
 protected:
  struct Scene {
    Rig rig;
    Source source = rig.publish(64 * kKiB);
    Buffer target = rig.destination(32 * kKiB);

    [[nodiscard]] Read start(std::int64_t runs) const {
      return rig.start(source, target, {every_other_run(runs, 8)});
    }
  };

  /// Waits for the job, and checks that the device holds nothing that could still write.
  static transport::Outcome drained(Read& read) {
    transport::Outcome outcome = read.outcome.get();
    EXPECT_EQ(nic::census().unfinished, 0);
    return outcome;
  }
};

TEST_F(VerbsFaults, AnyPostMayFail) {
  constexpr int kRuns = 300;
  for (int k = 0; k < kRuns; ++k) {
    SCOPED_TRACE(k);
    const Scene scene{connected_rig(cable_)};
    nic::inject(nic::Call::PostRequest, k, ENOMEM);
    Read read = scene.start(kRuns);
    const transport::Outcome outcome = drained(read);
    EXPECT_EQ(code_of(outcome), ErrorCode::System);
    EXPECT_EQ(outcome.operations, k);
    EXPECT_FALSE(scene.rig.channel->healthy());
    EXPECT_EQ(nic::census().queue_pairs, 2) << "the flush alone must account for every request";
  }
}

TEST_F(VerbsFaults, APartialPostDrainsEvenIfNothingMoreCanBePosted) {
  const Scene scene{connected_rig(cable_)};
  nic::behave({.pace = nic::Pace::Stalled});
  nic::inject(nic::Call::PostRequest, 5, EINVAL, 1000);
  Read read = scene.start(20);
  EXPECT_EQ(code_of(drained(read)), ErrorCode::System);
}

TEST_F(VerbsFaults, CancellingAStuckJobCatchesItsNeighboursAsBystanders) {
  Scene scene{connected_rig(cable_)};
  nic::behave({.pace = nic::Pace::Stalled});
  Read before = scene.start(10);
  Read cancelled = scene.start(10);
  Read half_posted = scene.start(1000);
  Read unposted = scene.start(10);
  scene.rig.channel->cancel(cancelled.id);

  EXPECT_EQ(code_of(drained(cancelled)), ErrorCode::Cancelled);
  EXPECT_FALSE(scene.rig.channel->healthy());
  Read late = scene.start(10);
  for (Read* read : {&before, &half_posted, &unposted, &late}) {
    const transport::Outcome outcome = read->outcome.get();
    EXPECT_EQ(code_of(outcome), ErrorCode::PeerLost);
    EXPECT_TRUE(outcome.bystander);
  }

  nic::behave({});
  scene.rig.connect();
  scene.rig.import(scene.source);
  EXPECT_EQ(scene.rig.read_exactly(scene.source, scene.target, {every_other_run(10, 8)}), 10);
}

TEST_F(VerbsFaults, CancellingAnUnpostedJobDisturbsNobody) {
  const Scene scene{connected_rig(cable_)};
  nic::behave({.pace = nic::Pace::Stalled});
  Read first = scene.start(1000);
  Read cancelled = scene.start(10);
  scene.rig.channel->cancel(cancelled.id);
  const transport::Outcome outcome = cancelled.outcome.get();
  EXPECT_EQ(code_of(outcome), ErrorCode::Cancelled);
  EXPECT_EQ(outcome.operations, 0);

  nic::behave({});
  EXPECT_EQ(code_of(drained(first)), std::nullopt);
  EXPECT_TRUE(scene.rig.channel->healthy());
}

TEST_F(VerbsFaults, AJobThatStopsWithinItsGraceLeavesTheChannelHealthy) {
  // A busy machine may overrun the grace, but hardly every time.
  bool survived = false;
  for (int attempt = 0; attempt < 20 && !survived; ++attempt) {
    const Scene scene{connected_rig(cable_)};
    nic::behave({.pace = nic::Pace::Stalled});
    Read cancelled = scene.start(1000);
    Read next = scene.start(10);
    scene.rig.channel->cancel(cancelled.id);
    nic::behave({});
    const transport::Outcome outcome = cancelled.outcome.get();
    EXPECT_EQ(code_of(outcome), ErrorCode::Cancelled);
    EXPECT_LT(outcome.operations, 1000);
    const bool next_succeeded = !next.outcome.get().error;
    std::this_thread::sleep_for(milliseconds(150));
    survived = next_succeeded && scene.rig.channel->healthy();
  }
  EXPECT_TRUE(survived);
}

TEST_F(VerbsFaults, AQueueThatWillNotFlushIsDestroyedBeforeTheJobEnds) {
  const Scene scene{connected_rig(cable_)};
  nic::behave({.pace = nic::Pace::Frozen});
  nic::inject(nic::Call::DestroyQueuePair, 0, EBUSY);
  Read read = scene.start(10);
  scene.rig.channel->cancel(read.id);
  EXPECT_EQ(code_of(drained(read)), ErrorCode::Cancelled);
}

TEST_F(VerbsFaults, AQueueThatRefusesTheErrorStateIsDestroyed) {
  const Scene scene{connected_rig(cable_)};
  nic::behave({.pace = nic::Pace::Stalled});
  nic::inject(nic::Call::ModifyQueuePair, 0, EIO);
  Read read = scene.start(10);
  scene.rig.channel->cancel(read.id);
  EXPECT_EQ(code_of(drained(read)), ErrorCode::Cancelled);
}

TEST_F(VerbsFaults, ABrokenCompletionQueueEndsItsJobs) {
  const Scene scene{connected_rig(cable_)};
  nic::inject(nic::Call::PollCompletions, 0, EIO, 1000);
  Read read = scene.start(1000);
  EXPECT_EQ(code_of(drained(read)), ErrorCode::PeerLost);
  EXPECT_FALSE(scene.rig.channel->healthy());
}

TEST_F(VerbsFaults, ADeadDeviceEndsItsJobs) {
  const Scene scene{connected_rig(cable_)};
  nic::behave({.pace = nic::Pace::Stalled});
  Read read = scene.start(1000);
  nic::kill_device("mlx5_0");
  const transport::Outcome outcome = drained(read);
  EXPECT_EQ(code_of(outcome), ErrorCode::PeerLost);
  EXPECT_FALSE(outcome.bystander);
}

TEST_F(VerbsFaults, JobsAheadOfAFailureSucceed) {
  const Scene scene{connected_rig(cable_)};
  Source withdrawn = scene.rig.publish(kKiB);
  withdrawn.registration.reset();
  nic::behave({.pace = nic::Pace::Stalled});
  Read ahead = scene.start(50);
  Read culprit = scene.rig.start(withdrawn, scene.target, {every_other_run(5, 8)});
  nic::behave({});
  EXPECT_EQ(code_of(ahead.outcome.get()), std::nullopt);
  EXPECT_EQ(code_of(drained(culprit)), ErrorCode::VersionRevoked);
}

TEST_F(VerbsFaults, PublishedMemoryIsNeverWritten) {
  const Scene scene{connected_rig(cable_)};
  Buffer published{.mapping = Mapping::anonymous(kKiB)};
  published.poison();
  published.registration = scene.rig.reader->register_memory(
      {.data = published.mapping->data(), .size = kKiB}, transport::Access::Published);
  Read read = scene.rig.start(scene.source, published, {{.run_length = kKiB}});
  EXPECT_EQ(code_of(drained(read)), ErrorCode::System);
  EXPECT_TRUE(published.poisoned());
}

TEST_F(VerbsFaults, ThreadsConnectReadCancelAndLetGo) {
  const Scene scene{connected_rig(cable_)};
  const auto churn = [&] {
    for (int turn = 0; turn < 30; ++turn) {
      transport::Accepted accepted;
      const auto channel = scene.rig.reader->connect(
          {"owner:1"},
          [&](const Bytes& offer) { return (accepted = scene.rig.owner->accept(offer)).answer; },
          Deadline(Seconds(60)));
      const std::vector regions{scene.source.description()};
      const auto remote = channel->import(regions, Deadline(Seconds(60))).at(0);
      const Buffer target = scene.rig.destination(32 * kKiB);
      const auto ended = std::make_shared<std::promise<bool>>();
      auto failed = ended->get_future();
      const transport::JobId id = channel->read(
          {.segments = {{remote.get(), target.registration.get(), every_other_run(600, 8)}},
           .done = [ended](const auto& outcome) { ended->set_value(outcome.error.has_value()); }});
      if (turn % 3 == 1) channel->cancel(id);
      if (turn % 3 == 2) accepted.state.reset();
      EXPECT_TRUE(!failed.get() || turn % 3 != 0);
    }
  };
  std::vector<std::jthread> threads(8);
  for (std::jthread& thread : threads) thread = std::jthread(churn);
}

}  // namespace
}  // namespace shardwire::test
