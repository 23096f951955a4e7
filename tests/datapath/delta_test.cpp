#include <random>

#include <gtest/gtest.h>

#include "datapath/delta/codec.hpp"
#include "layout/copies.hpp"
#include "layout/host_copy.hpp"
#include "shardwire/error.hpp"

namespace shardwire::datapath {
namespace {

using Memory = std::vector<std::byte>;

class Delta : public ::testing::Test {
 public:
  static constexpr std::int64_t kBytes = 4096;

  std::int64_t below(std::int64_t end) { return static_cast<std::int64_t>(random() % end); }

  Memory changed(Memory memory, std::int64_t one_in) {
    for (std::byte& byte : memory) {
      if (below(one_in) == 0) byte ^= static_cast<std::byte>(1 + below(255));
    }
    return memory;
  }

  std::mt19937 random{7};  // NOLINT(bugprone-random-generator-seed): to be repeatable.
};

TEST_F(Delta, ExactlyTheElementsThatDifferAreMarked) {
  for (int round = 0; round < 200; ++round) {
    const std::int64_t unit = std::int64_t{1} << (round % 4);
    const Memory old = changed(Memory(kBytes), 1);
    const Memory now = changed(old, 1 + below(60));
    const std::int64_t cut = below(kBytes / unit) * unit;
    // Aligned for streaming stores, or in place.
    const auto other = Mapping::anonymous(kBytes);
    Memory before = old;
    std::byte* destination = round % 8 < 4 ? before.data() : other->data();
    std::vector<std::uint64_t> words(kBytes / 64);
    for (const auto& [offset, end] : {std::pair(cut, kBytes), {0, cut}}) {
      layout::copy_and_mark({now.data() + offset, offset, end - offset}, before.data(), destination,
                            {words.data(), unit});
    }
    ASSERT_EQ(Memory(destination, destination + kBytes), now);
    std::vector<std::uint64_t> expected(words.size());
    for (std::int64_t i = 0; i < kBytes; ++i) {
      if (old[i] != now[i]) expected[i / unit / 64] |= std::uint64_t{1} << (i / unit % 64);
    }
    ASSERT_EQ(words, expected);
  }
}

TEST_F(Delta, TurnsAnyOldSliceIntoTheNewHoweverItIsCut) {
  for (int round = 0; round < 300; ++round) {
    const Memory old = changed(Memory(kBytes), 1);
    Memory now = old;
    const auto map = std::make_shared<const ChangeMap>(
        std::vector<ChangeMap::Extent>{{now.data(), kBytes, std::int64_t{1} << (round % 4)}});
    const Changes changes(map, 1, Changes(map));
    layout::copy_and_mark({changed(old, 1 + below(80)).data(), 0, kBytes}, now.data(), now.data(),
                          changes.marks_of(*map->find(now.data(), kBytes)));

    // Its runs need not be whole elements.
    const StridedCopy copy =
        layout::packed({below(64), 0, 1 + below(400), {{8, 500, 0}}}, layout::Side::Destination, 0);
    Memory slot(layout::total_bytes(copy));
    Memory expected = slot;
    layout::copy_on_host(copy, old.data(), slot.data());
    layout::copy_on_host(copy, now.data(), expected.data());
    Memory delta(2 * kBytes);
    DeltaEncoder encoder(changes, 1, expected.data(), delta);
    encoder.add(copy, now.data());
    ASSERT_TRUE(encoder.fits());
    delta.resize(encoder.size());
    DeltaDecoder decoder(delta);
    for (std::int64_t at = 0; at < std::ssize(slot);) {
      const std::int64_t length = std::min(1 + below(200), std::ssize(slot) - at);
      decoder.patch(slot.data() + at, length, {}, 0);
      at += length;
    }
    ASSERT_TRUE(decoder.done());
    ASSERT_EQ(slot, expected);
  }
}

TEST_F(Delta, ADamagedOneIsRefusedOrWritesOnlyWhereItMay) {
  int refused = 0;
  for (int round = 0; round < 2000; ++round) {
    const Memory delta = changed(Memory(1 + below(40), std::byte{3}), 1 + below(8));
    Memory slot(48);
    try {
      DeltaDecoder(delta).patch(slot.data() + 16, 16, {}, 0);
    } catch (const Error& error) {
      ASSERT_EQ(error.code(), ErrorCode::InvalidArgument);
      ++refused;
    }
    std::fill_n(slot.begin() + 16, 16, std::byte{});
    ASSERT_EQ(slot, Memory(48));
  }
  EXPECT_GT(refused, 100);
}

}  // namespace
}  // namespace shardwire::datapath
