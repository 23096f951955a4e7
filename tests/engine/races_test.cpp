// Trainers and readers in separate processes, racing over every transport.
#include "tests/engine/transport_fixture.hpp"

namespace shardwire::test {
namespace {

class Races : public OverTransport {
 protected:
  std::vector<std::unique_ptr<PeerProcess>> start_trainers(const Shape& shape, double patience) {
    std::vector<std::unique_ptr<PeerProcess>> trainers;
    for (int rank = 0; rank < 2; ++rank) {
      trainers.emplace_back(start_owner())
          ->run(fmt::format("share {} {} {} -", part_text("w", shape, "2:S(0)", rank), memory(),
                            patience));
    }
    return trainers;
  }

  std::unique_ptr<PeerProcess> start_worker(const Shape& shape, int rank) {
    auto worker = start_reader();
    worker->run("subscribe " + part_text("w", shape, "2:S(1)", rank));
    return worker;
  }

  /// One that has stopped in the middle of pulling version 1.
  std::unique_ptr<PeerProcess> start_frozen_worker(const Shape& shape) {
    auto worker = start_worker(shape, 0);
    worker->run("freeze_in_next_read");
    worker->send("pull 1");
    worker->await_frozen();
    return worker;
  }
};

TEST_P(Races, NoPullMixesVersions) {
  const Shape shape = {64, 512};
  const int last = slow() ? 100 : 1000;
  const auto trainers = start_trainers(shape, 60);
  for (const auto& trainer : trainers) trainer->run("update 1 1");
  const std::array workers = {start_worker(shape, 0), start_worker(shape, 1)};
  for (const auto& worker : workers) {
    EXPECT_EQ(worker->ask("pull 1"), "1");
    worker->send(fmt::format("pull_until {}", last));
  }
  for (const auto& trainer : trainers) trainer->send(fmt::format("update 2 {}", last));
  for (const auto& trainer : trainers) EXPECT_EQ(trainer->answer(), "ok");
  for (const auto& worker : workers) {
    const std::string pulls = worker->answer();
    ASSERT_EQ(pulls.find(':'), std::string::npos) << pulls;
    EXPECT_GT(std::stoi(pulls), 1);
  }
  for (const auto& trainer : trainers) EXPECT_EQ(trainer->counter("leases_revoked"), 0);
}

TEST_P(Races, TrainersThatNeverPauseDoNotStarveAReader) {
  const Shape shape = {64, 512};
  const auto trainers = start_trainers(shape, 60);
  const auto worker = start_worker(shape, 0);
  trainers[0]->run("update 1 40");
  trainers[1]->run("update 1 3");
  trainers[0]->send("update 41 1000000000");
  trainers[1]->send("update 4 1000000000");
  std::uint64_t version = 0;
  for (int pull = 0; pull < 20; ++pull) {
    const std::string pulled = worker->ask(fmt::format("pull {}", version + 1));
    EXPECT_EQ(pulled.find(':'), std::string::npos) << pulled;
    if (HasFailure()) break;
    EXPECT_GT(std::stoull(pulled), version);
    version = std::stoull(pulled);
  }
  for (const auto& trainer : trainers) trainer->kill();
}

TEST_P(Races, AFrozenReaderKeepsItsSnapshotOrIsRevokedAndTheTrainerGoesOn) {
  const Shape shape = {256, 512};
  const auto trainers = start_trainers(shape, 0.3);
  for (const auto& trainer : trainers) trainer->run("update 1 1");
  const auto worker = start_frozen_worker(shape);
  for (const auto& trainer : trainers) trainer->run("update 2 5");
  worker->thaw();
  const std::string answer = worker->answer();
  if (memory() == "copy") {
    EXPECT_EQ(answer, "1");
  } else {
    EXPECT_TRUE(answer.starts_with("VersionRevoked: cannot pull 'model'")) << answer;
  }
  EXPECT_EQ(worker->ask("pull 2"), "5");
}

TEST_P(Races, ADeadReadersLeaseEndsWithIt) {
  const Shape shape = {256, 512};
  const auto trainers = start_trainers(shape, 3600);
  for (const auto& trainer : trainers) trainer->run("update 1 1");
  const auto worker = start_frozen_worker(shape);
  EXPECT_EQ(trainers[0]->counter("leases"), 1);
  worker->kill();
  EXPECT_EQ(trainers[0]->ask("update 2 3"), "ok");
  EXPECT_TRUE(eventually([&] { return trainers[0]->counter("leases") == 0; }));
}

TEST_P(Races, AHungTrainerDoesNotHideTheRunThatReplacedIt) {
  const Shape shape = {16, 16};
  const auto hung = start_trainers(shape, 60);
  for (const auto& trainer : hung) trainer->run("update 95 95");
  const auto worker = start_worker(shape, 0);
  EXPECT_EQ(worker->ask("pull 0"), "95");
  hung[0]->freeze();
  worker->send("pull 0");
  const auto restarted = start_trainers(shape, 60);
  for (const auto& trainer : restarted) trainer->run("update 90 90");
  EXPECT_EQ(worker->answer(), "90");
}

TEST_P(Races, AKeyThatIsPutAgainAndAgainIsReadWhole) {
  const Shape shape = {64, 512};
  const int last = slow() ? 30 : 300;
  const auto owners = put_sharded(shape, "2:S(0)", 2);
  Client client = make_client();
  for (int version = 2; version <= last; ++version) {
    for (int rank = 0; rank < 2; ++rank) {
      owners[rank]->send(
          fmt::format("put {} {} {}", part_text("w", shape, "2:S(0)", rank), memory(), version));
    }
    const Part part = poisoned_part("w", shape, rank_slice("2:S(1)", 1, shape));
    const Report report = client.get(part);
    ASSERT_TRUE(holds(part, report.version)) << report.version;
    ASSERT_GE(report.version, version - 1);
    for (const auto& owner : owners) ASSERT_EQ(owner->answer(), "ok");
  }
  for (const auto& owner : owners) {
    EXPECT_TRUE(eventually([&] { return owner->counter("publications") == 1; }));
  }
}

INSTANTIATE_TEST_SUITE_P(All, Races, ::testing::ValuesIn(all_ways()),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace shardwire::test
