// Subscriptions whose destinations cannot take the source's bytes as they are.
#include <algorithm>
#include <numeric>
#include <random>
#include <set>
#include <thread>

#include <gtest/gtest.h>

#include "core/limits.hpp"
#include "core/tensor/tensor.hpp"
#include "tests/engine/cluster.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/tensors.hpp"

namespace shardwire::test {
namespace {

class Staging : public Cluster {
 protected:
  Share publish(const std::vector<Part>& parts) {
    Share share = volume.share("model", parts);
    share.publish(1);
    return share;
  }
};

template <class Element>
std::vector<Element> counting(std::int64_t count) {
  std::vector<Element> elements(count);
  std::iota(elements.begin(), elements.end(), Element{});
  return elements;
}

template <class Element>
std::vector<Element> elements_of(const TensorView& view) {
  const std::vector<std::byte> bytes = bytes_of(view);
  std::vector<Element> elements(bytes.size() / sizeof(Element));
  std::ranges::copy(bytes, std::as_writable_bytes(std::span(elements)).begin());
  return elements;
}

std::vector<Part> numbered_parts(int count, const Shape& shape) {
  std::vector<Part> parts;
  parts.reserve(count);
  for (int i = 0; i < count; ++i) parts.push_back(source_part(std::to_string(i), shape, {}, i));
  return parts;
}

std::vector<Part> staged(const std::vector<Part>& sources) {
  std::vector<Part> parts;
  parts.reserve(sources.size());
  for (const Part& source : sources) parts.push_back({.key = source.key, .staged = true});
  return parts;
}

/// A box of a 60 x 48 tensor, with each dim split in up to three and those in any order in memory.
template <class Element>
Part split_at_random(std::mt19937& random, std::vector<Element>& memory, DType dtype) {
  Slice box;
  Shape shape;
  for (const std::int64_t whole : {60, 48}) {
    std::int64_t size = 1;
    for (auto factors = 1 + (random() % 3); factors > 0; --factors) {
      size *= shape.emplace_back(1 + (random() % 3));
    }
    box.shape.push_back(size);
    box.offsets.push_back(static_cast<std::int64_t>(random()) % (whole - size));
  }
  std::vector<std::size_t> order = counting<std::size_t>(std::ssize(shape));
  std::ranges::shuffle(order, random);
  memory.assign(count_elements(shape), -1);
  return {"w", {memory.data(), dtype, shape, dense_strides(shape, 1, order)}, box};
}

TEST_F(Staging, ABoxLandsInAViewWithSplitDimsWithOrWithoutACast) {
  std::vector<float> source = counting<float>(std::int64_t{60} * 48);
  const Share share = publish({{"w", view_of(source, DType::Float32, {60, 48})}});
  std::mt19937 random(5);  // NOLINT(bugprone-random-generator-seed): to be repeatable.
  std::set<bool> ways;
  const auto check = [&]<class Element>(std::vector<Element> memory, DType dtype) {
    const Part part = split_at_random(random, memory, dtype);
    const auto& box = std::get<Slice>(part.slice);
    std::vector<Element> expected;
    for (std::int64_t i = 0; i < std::ssize(memory); ++i) {
      const std::int64_t row = box.offsets[0] + (i / box.shape[1]);
      expected.push_back(source[(row * 48) + box.offsets[1] + (i % box.shape[1])]);
    }
    const Report report = client.subscribe("model", {part}, {.cast = true, .staging_bytes = kKiB})
                              .pull({.read = {.verify = true}});
    ASSERT_EQ(elements_of<Element>(part.tensor), expected);
    EXPECT_EQ(report.useful_bytes, memory.size() * sizeof(float));
    if (dtype == DType::Float32) ways.insert(report.staged_bytes == 0);
  };
  for (int round = 0; round < 150; ++round) {
    check(std::vector<float>{}, DType::Float32);
    check(std::vector<double>{}, DType::Float64);
  }
  EXPECT_EQ(ways.size(), 2);
}

TEST_F(Staging, AShapeThatIsNoSplitOfTheBoxIsRefused) {
  const Share share = publish({source_part("w", {4, 6})});
  for (const Shape& shape : {Shape{6, 4}, Shape{24}, Shape{2, 12}, Shape{2, 2, 5}}) {
    const Part part{"w", blank_tensor(shape), Slice{{0, 0}, {4, 6}}};
    EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {"'model/w'", "has shape"},
                           [&] { client.subscribe("model", {part}).pull(); }));
  }
}

TEST_F(Staging, ACastOfAnySizeStaysWithinTheCapAndReadsTiesOnce) {
  std::vector<double> source = counting<double>(300'000);
  const TensorView from = view_of(source, DType::Float64, {3, 100'000});
  const Share share = publish({{"a", from}, {"b", from}});
  std::vector<float> got(source.size());
  const TensorView to = view_of(got, DType::Float32, from.shape);
  const std::vector<Part> parts{{"a", to}, {"b", to}};
  EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {"float64", "cast=True"},
                         [&] { client.subscribe("model", parts).pull(); }));
  const Report report =
      client.subscribe("model", parts, {.cast = true, .staging_bytes = 64 * kKiB}).pull();
  EXPECT_EQ(got, counting<float>(300'000));
  EXPECT_EQ(report.useful_bytes, from.num_bytes());
  EXPECT_EQ(report.staged_bytes, from.num_bytes());
  EXPECT_EQ(report.staging_bytes, 64 * kKiB);
}

TEST_F(Staging, ACastThatWouldLoseTheValuesIsRefused) {
  std::vector<float> source{1, 1e6};
  const Share share = publish({{"w", view_of(source, DType::Float32, {2})}});
  const auto pull_as = [&](DType dtype) {
    return [&, dtype] {
      client.subscribe("model", {{"w", allocate_tensor({2}, dtype)}}, {.cast = true}).pull();
    };
  };
  EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {"'w'", "infinity"}, pull_as(DType::Float16)));
  EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {"scales"}, pull_as(DType::Float8E4M3)));
  EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {"int32"}, pull_as(DType::Int32)));
}

TEST_F(Staging, GroupsOfOneVersionTakeTurnsInOneBuffer) {
  const std::vector<Part> sources = numbered_parts(40, {1024});
  Share share = volume.share("model", sources, {.copy = true});
  share.publish(1);
  for (const bool reshare : {false, true}) {
    std::set<void*> addresses;
    std::set<std::string> loaded;
    const std::uint64_t version = share.version().value_or(0);
    const auto load = [&, caller = std::this_thread::get_id()](const std::vector<Part>& group) {
      EXPECT_EQ(std::this_thread::get_id(), caller);
      if (loaded.empty()) {
        for (const Part& source : sources) fill(source, std::stoi(source.key) + version);
        share.publish(version + 1);
      }
      for (const Part& part : group) {
        EXPECT_TRUE(holds(part, std::stoi(part.key) + version - 1)) << part.key;
        addresses.insert(part.tensor.data);
        loaded.insert(part.key);
      }
    };
    const SubscribeOptions options{.reshare = reshare, .load = load, .staging_bytes = 24 * kKiB};
    EXPECT_EQ(client.subscribe("model", staged(sources), options).pull().version, version);
    EXPECT_EQ(loaded.size(), 40);
    EXPECT_EQ(addresses.size(), 6);
  }
}

TEST_F(Staging, ALoadThatFailsEndsThePullAndLeavesNoVersion) {
  const std::vector<Part> sources = numbered_parts(8, {1024});
  Share share = publish(sources);
  bool fails = false;
  const auto load = [&](const std::vector<Part>&) {
    if (fails) throw Error(ErrorCode::Unsupported, "no such layer");
  };
  Subscription reads =
      client.subscribe("model", staged(sources), {.load = load, .staging_bytes = 8 * kKiB});
  reads.pull();
  fails = true;
  EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {"no such layer"}, [&] { reads.pull(); }));
  EXPECT_EQ(reads.version(), std::nullopt);
  fails = false;
  share.publish(2);
  EXPECT_EQ(reads.pull().version, 2);
}

TEST_F(Staging, OnlyACapThatWasAskedForRefusesALargeTensor) {
  const std::vector<Part> sources = numbered_parts(3, {kMiB});
  const Share share = publish(sources);
  std::size_t loaded = 0;
  SubscribeOptions options{.load = [&](const std::vector<Part>& group) { loaded += group.size(); }};
  Client(registry.address(), {{.staging_bytes = kMiB}})
      .subscribe("model", staged(sources), options)
      .pull();
  EXPECT_EQ(loaded, 3);
  options.staging_bytes = 7 * kMiB;
  EXPECT_TRUE(fails_with(ErrorCode::LimitExceeded, {"staging_bytes", "8388608"},
                         [&] { client.subscribe("model", staged(sources), options).pull(); }));
}

TEST_F(Staging, PartsAreChosenAgainOnlyForOtherKeysAndWorkersSupplyWhatTheyStaged) {
  std::vector<Part> sources = numbered_parts(2, {8});
  std::vector<std::size_t> chosen;
  std::vector<std::string> loaded;
  const auto subscribe = [&](Client& reader) {
    const auto parts = std::make_shared<std::vector<Part>>();
    const auto on_keys = [&, parts](const KeyTypes& keys) {
      chosen.push_back(keys.size());
      parts->clear();
      for (const auto& [key, type] : keys) parts->push_back({.key = key, .staged = true});
    };
    const auto load = [&](const std::vector<Part>& group) {
      for (const Part& part : group) {
        if (holds(part, std::stoi(part.key))) loaded.push_back(part.key);
        poison(part);  // As a loader may.
      }
    };
    return reader.subscribe("model", [parts] { return *parts; },
                            {.reshare = true, .load = load, .on_keys = on_keys});
  };
  Subscription first = subscribe(client);
  for (const int keys : {2, 2, 3}) {
    sources = numbered_parts(keys, {8});
    Share share = publish(sources);
    first.pull();
    share.close();
  }
  Client other(registry.address());
  loaded.clear();
  subscribe(other).pull();
  EXPECT_EQ(chosen, (std::vector<std::size_t>{2, 3, 3}));
  EXPECT_EQ(loaded, (std::vector<std::string>{"0", "1", "2"}));
}

TEST_F(Staging, TheCallerMayRefuseAVersionForItsUnreadKeysBeforeAnyWrite) {
  const Share share = publish(numbered_parts(2, {8}));
  const Part part = poisoned_part("0", {8});
  const auto refuse = [](const std::vector<std::string>& unread) {
    throw Error(ErrorCode::InvalidArgument, "nobody reads " + unread.at(0));
  };
  EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {"nobody reads 1"},
                         [&] { client.subscribe("model", {part}, {.on_agreed = refuse}).pull(); }));
  EXPECT_TRUE(is_poisoned(part));
}

}  // namespace
}  // namespace shardwire::test
