#include "engine/records/manifest.hpp"

#include <functional>
#include <tuple>

#include <gtest/gtest.h>

#include "shardwire/error.hpp"

namespace shardwire::engine {
namespace {

Form rows_of_matrix(layout::Interval rows, DType dtype = DType::Float16) {
  return {.type = {.dtype = dtype, .shape = {8, 4}},
          .shard = {{.intervals = {{rows}, {{0, 4}}}}, 0, {8, 2}}};
}

Manifest manifest_of(const std::vector<std::tuple<std::string, Form, std::int64_t>>& entries) {
  std::vector<Manifest::Shard> shards;
  std::vector<Place> places;
  for (const auto& [key, form, offset] : entries) {
    shards.push_back({key, &form});
    places.push_back({1, offset});
  }
  Manifest manifest;
  manifest.fill(shards, places);
  return manifest;
}

TEST(Manifest, OnlyEqualFormsAreSharedAndOnlyEqualMemoryIsTied) {
  const Manifest sent = manifest_of({{"a", rows_of_matrix({0, 4}), 0},
                                     {"ab", rows_of_matrix({4, 8}), 32},
                                     {"abc", rows_of_matrix({0, 4}, DType::BFloat16), 0},
                                     {"b", rows_of_matrix({0, 4}), 96},
                                     {"c", rows_of_matrix({0, 4}), 0}});
  const Manifest read = decode_manifest(encode(sent));
  EXPECT_EQ(read.keys->keys, (std::vector<std::string>{"a", "ab", "abc", "b", "c"}));
  EXPECT_EQ(read.form_list->forms, (std::vector<std::uint32_t>{0, 1, 2, 0, 0}));
  EXPECT_EQ(read.forms, sent.forms);
  EXPECT_EQ(read.places, sent.places);
  for (std::uint32_t entry = 1; entry < 5; ++entry) {
    EXPECT_EQ((Entry{&read, entry}.is_tied_to({&read, 0})), entry == 4);
  }
}

TEST(Manifest, PartsThatDoNotFitEachOtherAreRefused) {
  const Manifest sound =
      manifest_of({{"a", rows_of_matrix({0, 4}), 0}, {"b", rows_of_matrix({4, 8}), 32}});
  const std::vector<std::function<void(Manifest&)>> faults = {
      [](Manifest& manifest) { manifest.forms.pop_back(); },
      [](Manifest& manifest) { manifest.places.pop_back(); },
      [](Manifest& manifest) { manifest.places.emplace_back(); },
      [](Manifest& manifest) { manifest.buffers = 0; },
      [](Manifest& manifest) { manifest.forms[0].shard.strides[0] = INT64_MAX / 4; },
      [](Manifest& manifest) { manifest.keys = std::make_shared<KeyList>(KeyList{{"a"}}); },
      [](Manifest& manifest) { manifest.keys = std::make_shared<KeyList>(KeyList{{"b", "a"}}); }};
  for (const auto& fault : faults) {
    Manifest damaged = sound;
    fault(damaged);
    EXPECT_THROW(decode_manifest(encode(damaged)), Error);
  }
}

TEST(Manifest, PlacesSurviveAnyDistance) {
  const std::vector<Place> places = {
      {UINT64_MAX, INT64_MAX}, {0, INT64_MIN}, {0, INT64_MAX}, {0, -1}};
  Manifest manifest;
  manifest.keys = std::make_shared<KeyList>(KeyList{{"a", "b", "c", "d"}});
  EXPECT_EQ(decode_places(encode_places(places), manifest), places);
}

}  // namespace
}  // namespace shardwire::engine
