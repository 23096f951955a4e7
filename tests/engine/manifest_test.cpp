#include "engine/records/manifest.hpp"

#include <gtest/gtest.h>

#include "shardwire/error.hpp"

namespace shardwire::engine {
namespace {

Entry rows_of_matrix(std::string key, layout::Interval rows, std::int64_t offset,
                     DType dtype = DType::Float16) {
  const Form form{.type = {.dtype = dtype, .shape = {8, 4}},
                  .shard = {{.intervals = {{rows}, {{0, 4}}}}, 0, {8, 2}}};
  return {std::move(key), std::make_shared<const Form>(form), offset};
}

Manifest manifest_of(std::vector<Entry> entries) {
  return {.entries = std::move(entries), .buffers = {{{.region = 1}}}};
}

TEST(Manifest, OnlyEqualFormsAreShared) {
  const Manifest sent = manifest_of(
      {rows_of_matrix("a", {0, 4}, 0), rows_of_matrix("b", {4, 8}, 32),
       rows_of_matrix("c", {0, 4}, 64, DType::BFloat16), rows_of_matrix("d", {0, 4}, 96)});
  const Manifest read = decode_manifest(encode(sent));
  ASSERT_EQ(read.entries.size(), 4);
  for (std::size_t i = 0; i < 4; ++i) {
    EXPECT_EQ(read.entries[i].key, sent.entries[i].key);
    EXPECT_EQ(read.entries[i].offset, sent.entries[i].offset);
    EXPECT_EQ(*read.entries[i].form, *sent.entries[i].form);
  }
  EXPECT_EQ(read.entries[0].form, read.entries[3].form);
}

TEST(Manifest, AKnownFormIsCheckedAtEachOffsetAndPlace) {
  const Entry first = rows_of_matrix("a", {0, 4}, 0);
  Entry misplaced = rows_of_matrix("b", {0, 4}, 0);
  misplaced.place = 1;
  for (const Entry& second :
       {misplaced, rows_of_matrix("b", {0, 4}, -1), rows_of_matrix("b", {0, 4}, INT64_MAX / 2)}) {
    EXPECT_THROW(decode_manifest(encode(manifest_of({first, second}))), Error);
  }
}

TEST(Manifest, AnyGuessFindsAllShardsOfAKey) {
  const Manifest manifest =
      manifest_of({rows_of_matrix("a", {0, 4}, 0), rows_of_matrix("b", {0, 4}, 32),
                   rows_of_matrix("b", {4, 8}, 64), rows_of_matrix("c", {0, 4}, 96)});
  for (std::size_t guess = 0; guess < 6; ++guess) {
    EXPECT_EQ(manifest.find("b", guess).data(), &manifest.entries[1]);
    EXPECT_EQ(manifest.find("b", guess).size(), 2);
    EXPECT_TRUE(manifest.find("bb", guess).empty());
  }
}

}  // namespace
}  // namespace shardwire::engine
