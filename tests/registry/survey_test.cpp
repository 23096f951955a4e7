#include <unistd.h>

#include <gmock/gmock.h>

#include "tests/engine/cluster.hpp"
#include "tests/registry/site.hpp"
#include "tests/support/metrics.hpp"

namespace shardwire::test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::SizeIs;

class Surveys : public OnEitherBackend {
 public:
  /// Each rank holds two rows of "w".
  Share share_rank(std::int64_t rank, std::int64_t size, const std::string& run = "first") {
    return volume.share("org/m", {source_part("w", {2 * size, 4}, rows(2 * rank, 2, 4))},
                        {.rank = rank, .world_size = size, .run = run});
  }
  std::vector<RunInfo> runs() { return client.survey().models.at(0).runs; }

  Volume volume{address()};
  Client client{address()};
};

INSTANTIATE_TEST_SUITE_P(, Surveys, both_backends(), backend_name);

TEST_P(Surveys, SayExactlyWhatAVersionLacks) {
  std::vector<Share> shares = {share_rank(0, 4), share_rank(1, 4), share_rank(2, 4)};
  shares[0].publish(1);
  shares[2].publish(1);
  RunInfo run = runs().at(0);
  EXPECT_EQ(run.name, "first");
  EXPECT_EQ(run.state, RunState::Incomplete);
  EXPECT_EQ(run.keys, 1);
  EXPECT_EQ(run.bytes, 128);
  EXPECT_THAT(run.absent_ranks, ElementsAre(3));
  EXPECT_EQ(run.ranks.at(1).volume, "");
  EXPECT_EQ(run.ranks.at(2).volume, volume.address());
  ASSERT_THAT(run.versions, SizeIs(1));
  EXPECT_THAT(run.versions[0].missing_ranks, ElementsAre(1, 3));
  EXPECT_EQ(run.versions[0].gaps.at(0).key, "org/m/w");
  EXPECT_THAT(run.versions[0].gaps.at(0).regions, ElementsAre(rows(2, 2, 4), rows(6, 2, 4)));

  shares[1].publish(1);
  shares.emplace_back(share_rank(3, 4)).publish(1);
  run = runs().at(0);
  EXPECT_EQ(run.state, RunState::Current);
  EXPECT_TRUE(run.versions.at(0).complete());

  shares[0].publish(2);
  run = runs().at(0);
  ASSERT_THAT(run.versions, SizeIs(2));
  EXPECT_EQ(run.versions[0].version, 2);
  EXPECT_THAT(run.versions[0].missing_ranks, ElementsAre(1, 2, 3));
  EXPECT_THAT(run.versions[0].gaps.at(0).regions, ElementsAre(rows(2, 6, 4)));
  EXPECT_THAT(run.versions[1].missing_ranks, IsEmpty());
  EXPECT_THAT(run.versions[1].passed_ranks, ElementsAre(0));
  EXPECT_THAT(run.versions[1].gaps.at(0).regions, ElementsAre(rows(0, 2, 4)));

  shares[3].close();
  EXPECT_EQ(runs().at(0).state, RunState::Diminished);
  EXPECT_THAT(runs().at(0).absent_ranks, ElementsAre(3));
}

TEST_P(Surveys, ShowGapsAndConflictsThoughAllRanksHavePublished) {
  Share first = volume.share("m", {source_part("a", {4, 4}, rows(0, 3, 4)), source_part("b", {2})},
                             {.rank = 0, .world_size = 2});
  Share last = volume.share("m", {source_part("b", {3}), source_part("c", {2})},
                            {.rank = 1, .world_size = 2});
  first.publish(1);
  last.publish(1);
  const VersionInfo version = runs().at(0).versions.at(0);
  EXPECT_FALSE(version.complete());
  EXPECT_THAT(version.missing_ranks, IsEmpty());
  ASSERT_THAT(version.gaps, SizeIs(2));
  EXPECT_THAT(version.gaps[0].regions, ElementsAre(rows(3, 1, 4)));
  EXPECT_THAT(version.gaps[1].conflict, ::testing::HasSubstr("'m/b' disagree"));

  first.publish(2);
  const Gap whole_key = runs().at(0).versions.at(0).gaps.back();
  EXPECT_EQ(whole_key.key, "m/c");
  EXPECT_THAT(whole_key.regions, ElementsAre(Slice{{0}, {2}}));
}

TEST_P(Surveys, ShowANewerPutThatIsIncomplete) {
  volume.put(source_part("w", {4, 4}), {.version = 1});
  volume.put(source_part("w", {4, 4}, rows(0, 1, 4)), {.version = 2});
  const Survey survey = client.survey();
  EXPECT_EQ(survey.keys.at(0).version, 1);
  ASSERT_THAT(survey.incomplete_puts, SizeIs(1));
  EXPECT_EQ(survey.incomplete_puts[0].version, 2);
  EXPECT_THAT(survey.incomplete_puts[0].regions, ElementsAre(rows(1, 3, 4)));
  EXPECT_EQ(survey.volumes.at(0).shards, 2);
  EXPECT_EQ(survey.volumes.at(0).bytes, 80);
  EXPECT_THAT(client.survey("", {.keys = false}).keys, IsEmpty());
}

TEST_P(Surveys, FollowReadersThroughRunsUntilTheyGo) {
  const auto subscribe = [&](bool reshare) {
    return client.subscribe("org/m", {poisoned_part("w", {2, 4})}, {.reshare = reshare});
  };
  Subscription plain = subscribe(false);
  ReaderInfo reader = client.survey().readers.at(0);
  EXPECT_TRUE(reader.connected);
  EXPECT_EQ(reader.model, "org/m");
  EXPECT_EQ(reader.pid, ::getpid());
  EXPECT_EQ(reader.client, client.metrics().at(0).labels.at("id"));
  EXPECT_EQ(reader.version, std::nullopt);

  Share old_run = share_rank(0, 1);
  old_run.publish(9);
  plain.pull();
  Share new_run = share_rank(0, 1, "restarted");
  new_run.publish(3);
  ASSERT_THAT(runs(), SizeIs(2));
  EXPECT_EQ(runs()[0].name, "restarted");
  EXPECT_EQ(runs()[1].state, RunState::Superseded);
  EXPECT_EQ(client.survey().readers.at(0).run, runs()[1].id);
  plain.pull();
  plain.close();
  subscribe(false);  // One that never pulled leaves no trace.
  ASSERT_THAT(client.survey().readers, SizeIs(1));
  reader = client.survey().readers[0];
  EXPECT_FALSE(reader.connected);
  EXPECT_EQ(reader.version, 3);
  EXPECT_EQ(reader.run, runs()[0].id);

  Subscription resharing = subscribe(true);
  resharing.pull();
  const Survey survey = client.survey();
  ASSERT_THAT(survey.readers, SizeIs(2));
  EXPECT_NE(survey.readers[1].reshares_at, "");
  EXPECT_EQ(survey.readers[1].offers, 3);
  EXPECT_THAT(survey.volumes, SizeIs(1));
}

TEST_P(Surveys, KeepToAPrefixAndTakeOneRequest) {
  Volume idle(address());
  Share share = share_rank(0, 1);
  share.publish(1);
  const Subscription reader = client.subscribe("org/m", {poisoned_part("w", {2, 4})});
  ASSERT_TRUE(eventually([&] { return client.survey().volumes.size() == 2; }));
  const std::uint64_t requests = client.counters().at("registry_requests");
  for (const char* prefix : {"or", "org/m", "org/m/", "org/m/w"}) {
    const Survey survey = client.survey(prefix);
    EXPECT_EQ(survey.models.at(0).runs.at(0).name, "first") << prefix;
    EXPECT_THAT(survey.readers, SizeIs(1)) << prefix;
    EXPECT_THAT(survey.keys, SizeIs(1)) << prefix;
    ASSERT_THAT(survey.volumes, SizeIs(1)) << prefix;
    EXPECT_EQ(survey.volumes[0].id, series(volume.metrics(), "leases").labels.at("id"));
  }
  EXPECT_EQ(client.counters().at("registry_requests") - requests, 4);
  const Survey other = client.survey("org/mm");
  EXPECT_TRUE(other.models.empty() && other.readers.empty() && other.volumes.empty());
  idle.close();
  EXPECT_THAT(client.survey().volumes, SizeIs(1));
}

TEST_P(Surveys, AreWholeAgainAfterTheRegistryRestarts) {
  Share share = share_rank(0, 1);
  share.publish(5);
  Subscription subscription = client.subscribe("org/m", {poisoned_part("w", {2, 4})});
  subscription.pull();
  stop();
  start_afresh();
  ASSERT_TRUE(eventually([&] { return !client.survey().models.empty(); }));
  const Survey survey = client.survey();
  EXPECT_EQ(survey.models.at(0).runs.at(0).name, "first");
  EXPECT_EQ(survey.volumes.at(0).pid, ::getpid());
  EXPECT_TRUE(survey.readers.at(0).connected);
  EXPECT_EQ(survey.readers.at(0).version, 5);
}

}  // namespace
}  // namespace shardwire::test
