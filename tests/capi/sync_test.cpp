// Shares and subscriptions: that each option and callback reaches the engine, and comes back.

#include <algorithm>
#include <array>
#include <barrier>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <thread>

#include <gmock/gmock.h>

#include "tests/capi/fixture.hpp"
#include "tests/support/gpu.hpp"

namespace shardwire::test {
namespace {

using ShareHandle = std::unique_ptr<shardwire_share, decltype(&shardwire_share_destroy)>;
using SubscriptionHandle =
    std::unique_ptr<shardwire_subscription, decltype(&shardwire_subscription_destroy)>;

class SyncFromC : public FromC {
 public:
  shardwire_share* share(const std::vector<shardwire_part>& parts,
                         shardwire_share_options options = {}) {
    options.struct_size = sizeof options;
    shardwire_share* made = nullptr;
    EXPECT_TRUE(
        ok(shardwire_share_create(volume, "m", parts.data(), parts.size(), &options, &made)));
    return shares.emplace_back(made, shardwire_share_destroy).get();
  }

  shardwire_subscription* subscribe(const std::vector<shardwire_part>& parts,
                                    shardwire_subscribe_options options = {}) {
    options.struct_size = sizeof options;
    shardwire_subscription* made = nullptr;
    EXPECT_TRUE(ok(shardwire_subscribe(client, "m", parts.data(), parts.size(), &options, &made)));
    return subscriptions.emplace_back(made, shardwire_subscription_destroy).get();
  }

  shardwire_status pull(shardwire_subscription* subscription, shardwire_call_options options = {}) {
    options.struct_size = sizeof options;
    return shardwire_pull(subscription, &options, &report);
  }

  /// Memory that outlives the shares and subscriptions.
  Described& keep(Part part) { return kept.emplace_back(std::move(part)); }

  Described& floats(const std::string& key, const Shape& whole, DType dtype, float value = 0,
                    const AnySlice& slice = {}) {
    const TensorView tensor = allocate_tensor(local_shape(slice, whole), dtype);
    if (value != 0) std::fill_n(static_cast<float*>(tensor.data), tensor.num_elements(), value);
    return keep({key, tensor, slice, whole});
  }

  template <class Object, class Ask>
  static std::optional<std::uint64_t> version_of(Object* object, Ask ask) {
    std::uint64_t version = 9;
    bool has_version = false;
    EXPECT_TRUE(ok(ask(object, &version, &has_version)));
    return has_version ? std::optional(version) : std::nullopt;
  }

  const Shape shape = {64, 32};
  std::deque<Described> kept;
  Described& source = keep(source_part("w", shape));
  Described& out = keep(poisoned_part("w", shape, rank_slice("2:S(1)", 1, shape)));
  std::vector<ShareHandle> shares;
  std::vector<SubscriptionHandle> subscriptions;
  shardwire_report report{.struct_size = sizeof report};
};

TEST_F(SyncFromC, VersionsArePublishedRetractedRestoredAndPulled) {
  shardwire_share* weights = share({source.c}, {.digest = true});
  shardwire_subscription* policy = subscribe({out.c});
  EXPECT_EQ(version_of(weights, shardwire_share_version), std::nullopt);
  EXPECT_TRUE(ends_with(SHARDWIRE_TIMEOUT, pull(policy, {.poll = true})));
  ASSERT_TRUE(ok(shardwire_share_publish(weights, 0, nullptr)));
  EXPECT_EQ(version_of(weights, shardwire_share_version), 0);
  EXPECT_TRUE(refused(shardwire_share_check_version(weights, 0), "0"));
  bool flag = false;
  EXPECT_TRUE(ok(shardwire_share_serves(weights, source.c.data, 4, &flag)) && flag);
  EXPECT_TRUE(ok(shardwire_share_retract(weights)));
  EXPECT_TRUE(ok(shardwire_share_serves(weights, source.c.data, 4, &flag)) && !flag);
  EXPECT_TRUE(ok(shardwire_share_restore(weights, nullptr, &flag)) && flag);
  ASSERT_TRUE(ok(pull(policy, {.verify = true})));
  EXPECT_TRUE(holds(out.part, 1));
  EXPECT_EQ(version_of(policy, shardwire_subscription_version), 0);
  EXPECT_TRUE(ok(shardwire_share_wait_pulled(weights, 1, nullptr)));

  EXPECT_TRUE(ok(pull(policy, {.poll = true})) && report.useful_bytes == 0);
  EXPECT_TRUE(ok(pull(policy, {.whole = true})) && report.useful_bytes == 4096);
  const std::uint64_t five = 5;
  EXPECT_TRUE(ends_with(SHARDWIRE_TIMEOUT, pull(policy, {.newer = true, .poll = true})));
  EXPECT_TRUE(ends_with(SHARDWIRE_TIMEOUT, pull(policy, {.poll = true, .min_version = 5})));
  EXPECT_TRUE(ends_with(SHARDWIRE_TIMEOUT, pull(policy, {.version = &five, .poll = true})));
  EXPECT_TRUE(refused(pull(policy, {.timeout = 1, .poll = true}), "not both"));

  const auto step = [](void* part) {
    fill(*static_cast<Part*>(part), 2);
    return SHARDWIRE_OK;
  };
  ASSERT_TRUE(ok(shardwire_share_update(weights, 5, step, &source.part, nullptr)));
  const shardwire_call_options brief{.struct_size = sizeof brief, .timeout = 0.01};
  EXPECT_TRUE(ends_with(SHARDWIRE_TIMEOUT, shardwire_share_wait_pulled(weights, 1, &brief)));
  const std::uint64_t zero = 0;
  const shardwire_call_options lagging{.struct_size = sizeof lagging, .version = &zero};
  EXPECT_TRUE(ok(shardwire_share_wait_pulled(weights, 1, &lagging)));
  EXPECT_TRUE(ok(pull(policy, {.version = &five})) && holds(out.part, 2));
  std::uint64_t available = 0;
  EXPECT_TRUE(ok(shardwire_subscription_available(policy, {}, &available, &flag)) && flag);
  EXPECT_EQ(available, 5);
  shardwire_bytes* table = nullptr;
  ASSERT_TRUE(ok(shardwire_subscription_explain(policy, &table)));
  EXPECT_THAT(take_bytes(table), ::testing::HasSubstr("'m' version 5"));
}

TEST_F(SyncFromC, AStagedDeltaIsCommitted) {
  shardwire_share* weights = share({source.c}, {.copy = true, .delta = true});
  shardwire_subscription* policy = subscribe({out.c});
  const shardwire_call_options options{
      .struct_size = sizeof options, .newer = true, .memory = "host"};
  shardwire_transfer* transfer = nullptr;
  ASSERT_TRUE(ok(shardwire_stage_async(policy, &options, &transfer)));
  ASSERT_TRUE(ok(shardwire_share_publish(weights, 1, nullptr)));
  EXPECT_TRUE(ok(shardwire_transfer_wait(transfer, &report)) && report.version == 1);
  shardwire_transfer_destroy(transfer);
  EXPECT_TRUE(is_poisoned(out.part));
  EXPECT_EQ(version_of(policy, shardwire_subscription_staged_version), 1);
  EXPECT_TRUE(ok(shardwire_commit(policy, nullptr, nullptr)) && holds(out.part, 1));

  static_cast<std::int32_t*>(source.c.data)[16] = 77;
  ASSERT_TRUE(ok(shardwire_share_publish(weights, 2, nullptr)));
  ASSERT_TRUE(ok(shardwire_stage(policy, &options, &report)));
  EXPECT_STREQ(report.method, "delta");
  std::uint64_t version = 0;
  EXPECT_TRUE(ok(shardwire_commit(policy, nullptr, &version)) && version == 2);
  EXPECT_EQ(*static_cast<std::int32_t*>(out.c.data), 77);

  const shardwire_call_options on_disk{.struct_size = sizeof on_disk, .memory = "disk"};
  EXPECT_TRUE(refused(shardwire_stage(policy, &on_disk, nullptr), "device, host, pinned"));
  ASSERT_TRUE(ok(shardwire_pull_async(policy, &options, &transfer)));
  shardwire_transfer_cancel(transfer);
  EXPECT_TRUE(ends_with(SHARDWIRE_CANCELLED, shardwire_transfer_wait(transfer, nullptr)));
  shardwire_transfer_destroy(transfer);
}

TEST_F(SyncFromC, WeightsMayLieOnAGpu) {
  if (!built_with_gpu()) GTEST_SKIP() << "this build has no GPU support";
  const Described& from = keep(source_part("w", shape, {}, 4, Storage::Gpu));
  const Described& into = keep(poisoned_part("w", shape, out.part.slice, Storage::Gpu));
  int device = -1;
  EXPECT_TRUE(ok(shardwire_device_of(into.c.data, &device)) && device == 0);
  const shardwire_stream stream{0, nullptr};
  const shardwire_call_options options{
      .struct_size = sizeof options, .streams = &stream, .stream_count = 1, .memory = "pinned"};
  ASSERT_TRUE(ok(shardwire_share_publish(share({from.c}), 1, &options)));
  shardwire_subscription* policy = subscribe({into.c});
  ASSERT_TRUE(ok(shardwire_stage(policy, &options, nullptr)));
  EXPECT_TRUE(ok(shardwire_commit(policy, &options, nullptr)) && holds(into.part, 4));
}

TEST_F(SyncFromC, BothEndsCast) {
  const std::array<const char*, 3> overrides = {"norm*", ""};
  shardwire_share* weights =
      share({floats("w", {4}, DType::Float32, 1.5).c, floats("norm", {4}, DType::Float32, 2.5).c},
            {.dtype = "bfloat16", .dtype_overrides = overrides.data()});
  ASSERT_TRUE(ok(shardwire_share_publish(weights, 1, nullptr)));
  const Described& wide = floats("w", {4}, DType::Float64);
  const Described& norm = floats("norm", {4}, DType::Float32);
  EXPECT_TRUE(ok(pull(subscribe({norm.c}))));
  EXPECT_EQ(static_cast<float*>(norm.c.data)[3], 2.5);
  EXPECT_TRUE(refused(pull(subscribe({wide.c})), "bfloat16"));
  EXPECT_TRUE(ok(pull(subscribe({wide.c}, {.cast = true}))) && report.staged_bytes == 8);
  EXPECT_EQ(static_cast<double*>(wide.c.data)[3], 1.5);
}

TEST_F(SyncFromC, ReportsListTheirSourcesAndTheKeysThatOneSideLacks) {
  ASSERT_TRUE(ok(shardwire_share_publish(share({source.c, keep(source_part("b", {2})).c}), 1, {})));
  Described& head = keep(poisoned_part("head", shape));
  head.c.fallback_key = "w";
  const std::vector parts = {head.c, keep(poisoned_part("extra", {2})).c};
  EXPECT_TRUE(ends_with(SHARDWIRE_KEY_NOT_FOUND, pull(subscribe(parts)), "extra"));
  ASSERT_TRUE(ok(pull(subscribe(parts, {.allow_missing = true}))));
  EXPECT_TRUE(holds(head.part, 1));

  const shardwire_report_details* details = nullptr;
  std::thread([&] { EXPECT_TRUE(refused(shardwire_last_report(&details), "thread")); }).join();
  ASSERT_TRUE(ok(shardwire_last_report(&details)));
  EXPECT_TRUE(ok(pull(subscribe({out.c}))));
  ASSERT_TRUE(details->missing_key_count == 1 && details->unread_key_count == 1);
  EXPECT_STREQ(details->missing_keys[0], "extra");
  EXPECT_STREQ(details->unread_keys[0], "b");
  ASSERT_EQ(details->source_count, 1);
  EXPECT_STREQ(details->sources[0]->source, shardwire_volume_address(volume));
  EXPECT_STREQ(details->sources[0]->transport, "tcp");
  EXPECT_EQ(details->sources[0]->useful_bytes, 8192);
  EXPECT_THAT(details->table, ::testing::HasSubstr(details->slowest_source));
  EXPECT_STRNE(details->run, "");
  shardwire_report_details_destroy(details);
}

struct Provided {
  const shardwire_part* part = nullptr;
  bool has_changed = true;
  int calls = 0;

  static shardwire_status provide(void* context, shardwire_part_list* list) {
    Provided& self = *static_cast<Provided*>(context);
    ++self.calls;
    shardwire_add_parts(list, self.part, 1);
    return SHARDWIRE_OK;
  }
  static bool changed(void* context) { return static_cast<Provided*>(context)->has_changed; }
};

TEST_F(SyncFromC, ProvidersFollowMemoryThatIsReleasedAndMoves) {
  Provided from{&source.c};
  Provided into{&out.c};
  shardwire_share* weights = share(
      {}, {.context = &from, .provide = Provided::provide, .parts_changed = Provided::changed});
  shardwire_subscription* policy = subscribe(
      {}, {.context = &into, .provide = Provided::provide, .parts_changed = Provided::changed});
  ASSERT_TRUE(ok(shardwire_share_publish(weights, 1, {})) && ok(pull(policy)));
  from = {&source.c, false};
  into = {&out.c, false};
  ASSERT_TRUE(ok(shardwire_share_publish(weights, 2, {})) && ok(pull(policy, {.newer = true})));
  EXPECT_EQ(from.calls + into.calls, 0);

  ASSERT_TRUE(ok(shardwire_share_release(weights)) && ok(shardwire_subscription_release(policy)));
  EXPECT_EQ(version_of(weights, shardwire_share_version), std::nullopt);
  EXPECT_EQ(version_of(policy, shardwire_subscription_version), std::nullopt);
  const Described& moved = keep(poisoned_part("w", shape));
  from = {&keep(source_part("w", shape, {}, 3)).c};
  into = {&moved.c};
  ASSERT_TRUE(ok(shardwire_share_publish(weights, 3, {})) && ok(pull(policy)));
  EXPECT_TRUE(holds(moved.part, 3) && holds(out.part, 1));

  into.part = nullptr;  // The provider overlooks that adding it fails.
  EXPECT_TRUE(refused(pull(policy), "`parts` must not be NULL"));
}

TEST_F(SyncFromC, ALoaderChoosesItsKeysAndIsGivenThemStaged) {
  struct Loader {
    const Described* wanted = nullptr;
    std::optional<shardwire_part> part;
    std::string events;
  } loader{&out};
  shardwire_subscribe_options options{.context = &loader};
  options.on_keys = [](void* context, const shardwire_key_type* const* keys, std::size_t count) {
    Loader& self = *static_cast<Loader*>(context);
    for (const shardwire_key_type* key : std::span(keys, count)) {
      self.events += std::string(key->key) + ":" + key->dtype + std::to_string(key->shape[0]) + " ";
    }
    self.part = {sizeof(shardwire_part), "w"};
    self.part->slice = &self.wanted->slice;
    self.part->staged = true;
    return SHARDWIRE_OK;
  };
  options.provide = [](void* context, shardwire_part_list* list) {
    const Loader& self = *static_cast<Loader*>(context);
    return self.part ? shardwire_add_parts(list, &*self.part, 1) : SHARDWIRE_OK;
  };
  options.on_agreed = [](void* context, const char* const* unread, std::size_t count) {
    static_cast<Loader*>(context)->events += std::string("unread ") + unread[count - 1];
    return SHARDWIRE_OK;
  };
  options.before_write = [](void* context) {
    static_cast<Loader*>(context)->events += ", write";
    return SHARDWIRE_OK;
  };
  options.load = [](void* context, const shardwire_part* const* parts, std::size_t count) {
    Loader& self = *static_cast<Loader*>(context);
    const shardwire_part& given = *parts[count - 1];
    Part got = self.wanted->part;
    got.tensor = {given.data, parse_dtype(given.dtype), {given.shape, given.shape + given.dims}};
    EXPECT_TRUE(holds(got, 1));
    EXPECT_EQ(given.slice->coordinate[0], 1);
    self.events += std::string(", load ") + given.key + " " + given.slice->placements[0];
    return SHARDWIRE_OK;
  };
  ASSERT_TRUE(ok(shardwire_share_publish(share({source.c, keep(source_part("b", {2})).c}), 1, {})));
  ASSERT_TRUE(ok(pull(subscribe({}, options))));
  EXPECT_EQ(loader.events, "b:int322 w:int3264 unread b, write, load w S(1)");
}

TEST_F(SyncFromC, ACallbacksFailureFailsItsCall) {
  shardwire_share* weights = share({source.c}, {.digest = true});
  ASSERT_TRUE(ok(shardwire_share_publish(weights, 1, nullptr)));
  const auto explains = [](void*) {
    return shardwire_fail(SHARDWIRE_CANCELLED, "the loss is NaN");
  };
  EXPECT_TRUE(ends_with(SHARDWIRE_CANCELLED, shardwire_share_update(weights, 2, explains, {}, {}),
                        "`body` failed: the loss is NaN"));
  EXPECT_EQ(version_of(weights, shardwire_share_version), 1);

  const auto is_silent = [](void*) { return SHARDWIRE_LIMIT_EXCEEDED; };
  EXPECT_TRUE(ends_with(SHARDWIRE_LIMIT_EXCEEDED,
                        pull(subscribe({out.c}, {.before_write = is_silent})),
                        "`before_write` returned the status 9"));
  EXPECT_TRUE(is_poisoned(out.part));
  EXPECT_EQ(shardwire_fail(-1, nullptr), SHARDWIRE_SYSTEM);
}

TEST_F(SyncFromC, ASubscriptionReshares) {
  ASSERT_TRUE(ok(shardwire_share_publish(share({source.c}), 1, nullptr)));
  shardwire_subscription* policy = subscribe({out.c}, {.reshare = true});
  ASSERT_TRUE(ok(pull(policy)));
  bool serves = false;
  EXPECT_TRUE(ok(shardwire_subscription_serves(policy, out.c.data, 4, &serves)) && serves);
  EXPECT_TRUE(ok(shardwire_subscription_retract(policy)));
  EXPECT_TRUE(ok(shardwire_subscription_serves(policy, out.c.data, 4, &serves)) && !serves);
}

/// Two threads as the ranks of a group.
struct TwoRanks {
  struct Rank {
    TwoRanks* pair;
    std::size_t index;
    int pending = 0;
  };

  template <class Number>
  static std::vector<Number> gather(void* context, const Number* mine, std::size_t count) {
    const Rank& rank = *static_cast<Rank*>(context);
    auto& [barrier, numbers, ranks] = *rank.pair;
    numbers.at(rank.index).assign(mine, mine + count);
    barrier.arrive_and_wait();
    std::vector<Number> all(numbers[0].begin(), numbers[0].end());
    all.insert(all.end(), numbers[1].begin(), numbers[1].end());
    barrier.arrive_and_wait();
    return all;
  }

  std::barrier<> barrier{2};
  std::array<std::vector<std::int64_t>, 2> numbers;
  std::array<Rank, 2> ranks = {{{this, 0}, {this, 1}}};
};

TEST_F(SyncFromC, AGroupPullsOrFailsTogetherWithEitherKindOfAllGather) {
  using Numbers = std::vector<std::int64_t>;
  TwoRanks pair;
  shardwire_group blocking{.struct_size = sizeof blocking, .size = 2, .context = pair.ranks.data()};
  blocking.all_gather = [](void* rank, const int64_t* mine, std::size_t count, int64_t* all) {
    std::ranges::copy(TwoRanks::gather(rank, mine, count), all);
    return SHARDWIRE_OK;
  };
  shardwire_group polled{.struct_size = sizeof polled, .size = 2, .context = &pair.ranks[1]};
  polled.start_all_gather = [](void* rank, const int64_t* mine, std::size_t count, void** pending) {
    *pending = new Numbers(TwoRanks::gather(rank, mine, count));
    ++static_cast<TwoRanks::Rank*>(rank)->pending;
    return SHARDWIRE_OK;
  };
  polled.test_all_gather = [](void*, void* pending, int64_t* all, bool* done) {
    std::ranges::copy(*static_cast<Numbers*>(pending), all);
    *done = true;
    return SHARDWIRE_OK;
  };
  shardwire_subscription* first = subscribe({out.c});
  EXPECT_TRUE(refused(pull(first, {.group = &polled}), "drop_all_gather"));
  polled.drop_all_gather = [](void* rank, void* pending) {
    delete static_cast<Numbers*>(pending);
    --static_cast<TwoRanks::Rank*>(rank)->pending;
  };

  ASSERT_TRUE(ok(shardwire_share_publish(share({source.c}), 1, nullptr)));
  for (const std::string key : {"w", "absent"}) {
    shardwire_subscription* second = subscribe({keep(poisoned_part(key, shape)).c});
    const shardwire_call_options options{.struct_size = sizeof options, .group = &polled};
    shardwire_transfer* transfer = nullptr;
    ASSERT_TRUE(ok(shardwire_pull_async(second, &options, &transfer)));
    const shardwire_status expected = key == "w" ? SHARDWIRE_OK : SHARDWIRE_KEY_NOT_FOUND;
    EXPECT_TRUE(ends_with(expected, pull(first, {.group = &blocking})));
    EXPECT_TRUE(ends_with(expected, shardwire_transfer_wait(transfer, nullptr)));
    shardwire_transfer_destroy(transfer);
  }
  EXPECT_TRUE(holds(out.part, 1));
  EXPECT_EQ(pair.ranks[1].pending, 0);
  blocking.size = 0;
  EXPECT_TRUE(refused(pull(first, {.group = &blocking}), "`size`"));
}

TEST_F(SyncFromC, RanksQuantiseABlockThatTheyShare) {
  const Shape whole = {4, 16};
  const std::array parts = {
      floats("w", whole, DType::Float32, 3, rank_slice("2:S(0)", 0, whole)).c,
      floats("w", whole, DType::Float32, 1000, rank_slice("2:S(0)", 1, whole)).c};
  TwoRanks pair;
  std::array<shardwire_share*, 2> made{};
  const auto publish = [&](std::int64_t rank) {
    const std::array<const char*, 2> keys = {"w"};
    const shardwire_block_fp8 fp8{sizeof fp8, keys.data(), nullptr, 4, 8, 0, "ue8m0"};
    shardwire_group group{.struct_size = sizeof group, .context = &pair.ranks.at(rank)};
    group.all_reduce_max = [](void* context, std::int32_t* numbers, std::size_t count) {
      const auto all = TwoRanks::gather(context, numbers, count);
      for (std::size_t i = 0; i < count; ++i) numbers[i] = std::max(all[i], all[count + i]);
      return SHARDWIRE_OK;
    };
    const shardwire_share_options options{.struct_size = sizeof options,
                                          .rank = rank,
                                          .world_size = 2,
                                          .quantize = &fp8,
                                          .group = &group};
    EXPECT_TRUE(
        ok(shardwire_share_create(volume, "m", &parts.at(rank), 1, &options, &made.at(rank))));
    EXPECT_TRUE(ok(shardwire_share_publish(made.at(rank), 1, nullptr)));
  };
  std::thread other(publish, 1);
  publish(0);
  other.join();

  const Described& scales = floats("w_scale_inv", {1, 2}, DType::Float32);
  const Described& codes = floats("w", whole, DType::Float8E4M3);
  EXPECT_TRUE(ok(pull(subscribe({scales.c, codes.c}))));
  // 1000 / 448 rounds up to 4, and 3 / 4 is 0x34 in E4M3.
  EXPECT_EQ(static_cast<float*>(scales.c.data)[1], 4);
  EXPECT_EQ(*static_cast<std::uint8_t*>(codes.c.data), 0x34);
  for (shardwire_share* each : made) shardwire_share_destroy(each);
}

TEST_F(SyncFromC, BadArgumentsAreNamed) {
  shardwire_share* none = nullptr;
  const auto share_with = [&](shardwire_share_options options) {
    options.struct_size = sizeof options;
    return shardwire_share_create(volume, "m", &source.c, 1, &options, &none);
  };
  const std::array<const char*, 2> odd = {"w"};
  const shardwire_block_fp8 fp8{.struct_size = sizeof fp8, .scale = "e5m2"};
  const shardwire_group idle{.struct_size = sizeof idle};
  EXPECT_TRUE(refused(share_with({.rank = 1}), "rank"));
  EXPECT_TRUE(refused(share_with({.dtype = "float7"}), "float7"));
  EXPECT_TRUE(refused(share_with({.dtype_overrides = odd.data()}), "'w' has no value"));
  EXPECT_TRUE(refused(share_with({.quantize = &fp8}), "float32, ue8m0"));
  EXPECT_TRUE(refused(share_with({.group = &idle}), "all_reduce_max"));
  EXPECT_TRUE(refused(share_with({.patience = -1}), "patience"));
  EXPECT_TRUE(refused(share_with({.max_snapshots = -1, .copy = true}), "max_snapshots"));
  EXPECT_TRUE(refused(share_with({.provide = Provided::provide}), "not both"));
  EXPECT_TRUE(ends_with(SHARDWIRE_UNSUPPORTED, share_with({.reserved = {1}})));
  EXPECT_TRUE(refused(shardwire_share_create(volume, nullptr, &source.c, 1, {}, &none), "name"));
  EXPECT_EQ(none, nullptr);

  shardwire_subscription* nothing = nullptr;
  const shardwire_subscribe_options tiny{.struct_size = sizeof tiny, .staging_bytes = 1};
  EXPECT_TRUE(
      refused(shardwire_subscribe(client, "m", &out.c, 1, &tiny, &nothing), "staging_bytes"));
  EXPECT_TRUE(refused(shardwire_subscribe(client, "m", &out.c, 1, {}, nullptr), "subscription"));
  EXPECT_TRUE(refused(shardwire_pull(nullptr, nullptr, nullptr), "subscription"));
  EXPECT_TRUE(refused(shardwire_add_parts(nullptr, &out.c, 1), "list"));
  shardwire_share* weights = share({source.c});
  shardwire_subscription* policy = subscribe({out.c});
  EXPECT_TRUE(refused(shardwire_share_update(weights, 1, nullptr, nullptr, nullptr), "body"));
  EXPECT_TRUE(refused(shardwire_share_version(weights, nullptr, nullptr), "version"));
  EXPECT_TRUE(refused(shardwire_commit(policy, nullptr, nullptr), "stage"));
  shardwire_share_close(weights);
  shardwire_subscription_close(policy);
  EXPECT_TRUE(refused(shardwire_share_publish(weights, 1, nullptr), "closed"));
  EXPECT_TRUE(refused(pull(policy), "closed"));
}

}  // namespace
}  // namespace shardwire::test
