#include <gtest/gtest.h>

#include "tests/capi/fixture.hpp"

namespace shardwire::test {
namespace {

using SurveyFromC = FromC;

TEST_F(SurveyFromC, AListingHasIncompleteKeysAndASurveyTheirGaps) {
  const Described top(source_part("a/w", {6, 8}, Slice{{0, 0}, {2, 8}}));
  ASSERT_TRUE(ok(shardwire_put(volume, &top.c, 1, nullptr)));
  ASSERT_TRUE(ok(shardwire_put_bytes(volume, "b", "v", 1, nullptr)));

  const shardwire_survey* survey = nullptr;
  ASSERT_TRUE(ok(shardwire_list(client, nullptr, nullptr, &survey)));
  ASSERT_EQ(survey->key_count, 2);
  const shardwire_listed_key& key = *survey->keys[0];
  EXPECT_EQ(key.struct_size, sizeof key);
  EXPECT_STREQ(key.key, "a/w");
  EXPECT_STREQ(key.dtype, "int32");
  EXPECT_EQ(Shape(key.shape, key.shape + key.dims), (Shape{6, 8}));
  EXPECT_STRNE(key.missing, "");
  ASSERT_EQ(key.shard_count, 1);
  EXPECT_STREQ(key.shards[0]->volume, shardwire_volume_address(volume));
  EXPECT_STREQ(key.shards[0]->slice, "[0:2, 0:8]");
  EXPECT_TRUE(survey->keys[1]->is_bytes && !key.is_bytes);
  shardwire_survey_destroy(survey);

  const shardwire_call_options options{.struct_size = sizeof options, .without_keys = true};
  ASSERT_TRUE(ok(shardwire_take_survey(client, "a/", &options, &survey)));
  shardwire_client_close(client);
  EXPECT_EQ(survey->key_count, 0);
  ASSERT_EQ(survey->incomplete_put_count, 1);
  ASSERT_EQ(survey->incomplete_puts[0]->region_count, 1);
  const shardwire_slice& gap = *survey->incomplete_puts[0]->regions[0];
  EXPECT_EQ(Shape(gap.offsets, gap.offsets + gap.dims), (Shape{2, 0}));
  EXPECT_EQ(Shape(gap.shape, gap.shape + gap.dims), (Shape{4, 8}));
  shardwire_survey_destroy(survey);
  shardwire_survey_destroy(nullptr);
}

TEST_F(SurveyFromC, ItTellsWhoLacksAVersionAndWhoHasPulled) {
  const Shape shape = {4, 4};
  const Described first(source_part("w", shape, rank_slice("2:S(0)", 0, shape)));
  const Described second(source_part("w", shape, rank_slice("2:S(0)", 1, shape)));
  const Described out(poisoned_part("w", shape));
  shardwire_share_options options{.struct_size = sizeof options, .world_size = 2, .run = "seven"};
  options.copy = true;
  shardwire_share* ahead = nullptr;
  shardwire_share* behind = nullptr;
  shardwire_subscription* subscription = nullptr;
  ASSERT_TRUE(ok(shardwire_share_create(volume, "m", &first.c, 1, &options, &ahead)));
  options.rank = 1;
  ASSERT_TRUE(ok(shardwire_share_create(volume, "m", &second.c, 1, &options, &behind)));
  ASSERT_TRUE(ok(shardwire_subscribe(client, "m", &out.c, 1, nullptr, &subscription)));
  ASSERT_TRUE(ok(shardwire_share_publish(ahead, 1, {})) &&
              ok(shardwire_share_publish(behind, 1, {})));
  ASSERT_TRUE(ok(shardwire_pull(subscription, nullptr, nullptr)));
  ASSERT_TRUE(ok(shardwire_share_wait_pulled(behind, 1, nullptr)));
  ASSERT_TRUE(ok(shardwire_share_publish(ahead, 2, nullptr)));

  const shardwire_survey* survey = nullptr;
  ASSERT_TRUE(ok(shardwire_take_survey(client, nullptr, nullptr, &survey)));
  ASSERT_TRUE(survey->model_count == 1 && survey->models[0]->run_count == 1);
  EXPECT_STREQ(survey->models[0]->name, "m");
  const shardwire_run_info& run = *survey->models[0]->runs[0];
  EXPECT_STREQ(run.name, "seven");
  EXPECT_STREQ(run.state, "current");
  EXPECT_TRUE(run.world_size == 2 && run.keys == 1 && run.bytes == 64);
  ASSERT_TRUE(run.rank_count == 2 && run.ranks[1]->version_count == 1);
  EXPECT_EQ(run.ranks[1]->versions[0], 1);
  const shardwire_version_info& newest = *run.versions[0];
  EXPECT_TRUE(newest.version == 2 && !newest.complete);
  ASSERT_EQ(newest.missing_rank_count, 1);
  EXPECT_EQ(newest.missing_ranks[0], 1);
  ASSERT_TRUE(survey->volume_count == 1 && survey->reader_count == 1);
  EXPECT_STREQ(survey->volumes[0]->address, shardwire_volume_address(volume));
  const shardwire_reader_info& reader = *survey->readers[0];
  EXPECT_TRUE(reader.connected && *reader.version == 1 && reader.offers == nullptr);
  EXPECT_STREQ(reader.run, run.id);
  shardwire_survey_destroy(survey);
  shardwire_subscription_destroy(subscription);
  shardwire_share_destroy(ahead);
  shardwire_share_destroy(behind);
}

}  // namespace
}  // namespace shardwire::test
