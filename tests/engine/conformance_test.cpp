// What every transport must do, across real processes.
#include <thread>

#include "core/limits.hpp"
#include "tests/engine/transport_fixture.hpp"

namespace shardwire::test {
namespace {

class Conformance : public OverTransport {
 protected:
  /// More jobs than a link has in flight, so that a read can be stopped part of the way.
  static Shape large() { return {rdma() ? 2560 : slow() ? 5120 : 12288, 1024}; }
  /// More slots than a reader has asked for when the first one lands. A GPU's are larger.
  static Shape many_slots() { return from_gpu() && into_gpu() ? Shape{12288, 1024} : large(); }

  /// Poisons the destination, gives late writes their chance, and looks again.
  static bool poison_stays(const Part& part, Client& client) {
    poison(part);
    const Part other = poisoned_part("w", *part.global_shape, Slice{{0, 0}, {300, 1024}});
    client.get(other);
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    return holds(other, 1) && is_poisoned(part);
  }
};

TEST_P(Conformance, EveryMethodReshardsExactly) {
  const Shape shape = {slow() ? 203 : 2003, 770};
  const auto owners = put_sharded(shape, "2:S(0)", 2);
  for (const Method method : usable({Method::Auto, Method::Direct, Method::Span, Method::Pack})) {
    Client client = make_client(method);
    for (const auto& [layout, rank] :
         {std::pair{"1:R", 0}, {"3:S(0)", 1}, {"4:S(1)", 3}, {"2x2:SS(1,5),S(0)", 2}}) {
      SCOPED_TRACE(fmt::format("{} {}", to_string(method), layout));
      const Part part = poisoned_part("w", shape, rank_slice(layout, rank, shape));
      const Report report = client.get(part);
      EXPECT_TRUE(holds(part, 1));
      EXPECT_EQ(report.transport, transport());
      EXPECT_EQ(report.useful_bytes, part.tensor.num_bytes());
      EXPECT_GT(report.operations, 0);
      if (method != Method::Auto) {
        EXPECT_EQ(report.method, to_string(method));
      }
      if (method == Method::Direct || method == Method::Pack) {
        EXPECT_EQ(report.wire_bytes, report.useful_bytes);
      }
    }
  }
}

TEST_P(Conformance, StridedDestinationsKeepTheirGaps) {
  const Shape shape = {67, 45};
  const auto owners = put_sharded(shape, "2:S(1)", 2);
  for (const Method method : usable({Method::Auto, Method::Direct, Method::Span, Method::Pack})) {
    Client client = make_client(method);
    const Part parent = poisoned_part("parent", {45, 134});
    Part transposed{"w", parent.tensor};
    transposed.tensor.shape = shape;
    transposed.tensor.strides = {2, 134};
    Part gaps = transposed;
    gaps.tensor.data = static_cast<std::int32_t*>(parent.tensor.data) + 1;
    client.get(transposed);
    EXPECT_TRUE(holds(transposed, 1)) << to_string(method);
    EXPECT_TRUE(is_poisoned(gaps)) << to_string(method);
  }
}

TEST_P(Conformance, ASmallSliceMovesOnlyItsElements) {
  const Shape shape = {512, 512};
  const auto owners = put_sharded(shape, "2:S(0)", 2);
  const Part part = poisoned_part("w", shape, Slice{{10, 20}, {5, 10}});
  const Report report = make_client(usable({Method::Direct, Method::Pack})[0]).get(part);
  EXPECT_TRUE(holds(part, 1));
  EXPECT_EQ(report.wire_bytes, 50 * 4);
  EXPECT_EQ(report.staging_bytes == 0, gpu_to_gpu() || (!from_gpu() && !into_gpu()));
  EXPECT_EQ(owners[1]->counter("connections_accepted"), 0);
}

TEST_P(Conformance, EmptyShardsPublishAndReadAsNoOps) {
  const Shape shape = {5, 3};
  const auto owners = put_sharded(shape, "4:S(0)", 4);
  Client client = make_client();
  for (const int readers : {2, 8}) {
    for (int rank = 0; rank < readers; ++rank) {
      const Part part =
          poisoned_part("w", shape, rank_slice(fmt::format("{}:S(0)", readers), rank, shape));
      EXPECT_EQ(client.get(part).useful_bytes, part.tensor.num_bytes());
      EXPECT_TRUE(holds(part, 1));
    }
  }
  EXPECT_EQ(owners[3]->counter("connections_accepted"), 0);
}

TEST_P(Conformance, ABatchCostsOneLookUpAndMessagesPerVolume) {
  constexpr int kKeys = 300;
  const Shape shape = {4, 6};
  std::vector<std::unique_ptr<PeerProcess>> owners;
  for (int rank = 0; rank < 2; ++rank) {
    const std::string part = part_text("k", shape, "2:S(0)", rank);
    owners.emplace_back(start_owner())
        ->run(fmt::format("put_many {} {} {}", kKeys, part, memory()));
  }
  std::vector<Part> parts;
  parts.reserve(kKeys);
  for (int i = 0; i < kKeys; ++i) parts.push_back(poisoned_part(fmt::format("k{}", i), shape));
  Client client = make_client();
  const Counters before = client.counters();
  const Report report = client.get_batch(parts);
  for (int i = 0; i < kKeys; ++i) ASSERT_TRUE(holds(parts[i], i)) << i;
  EXPECT_EQ(client.counters().at("registry_requests") - before.at("registry_requests"), 1);
  // A packed read also asks for a slot, and for its description.
  const int per_volume = report.method == "pack" ? 8 : 6;
  EXPECT_LE(client.counters().at("control_messages"), 2 * per_volume);
}

TEST_P(Conformance, StagingStaysUnderItsCap) {
  const Shape shape = {slow() ? 1024 : 8192, 1024};
  const auto owner = start_owner(2 * kMiB);
  owner->run(fmt::format("put {} {} 1", part_text("w", shape, "1:R", 0), memory()));
  for (const Method method : usable({Method::Span, Method::Pack})) {
    Client client = make_client(method, kMiB);
    const Part part = poisoned_part("w", shape, Slice{{0, 0}, {shape[0], 1000}});
    client.get(part);
    EXPECT_TRUE(holds(part, 1));
    EXPECT_LE(client.counters().at("staging_bytes"), kMiB);
  }
  EXPECT_LE(owner->counter("staging_bytes"), 2 * kMiB);
}

TEST_P(Conformance, ManyReadsUseAConstantNumberOfResources) {
  const Shape shape = {1000, 2};
  const auto owners = put_sharded(shape, "1:R", 1);
  Client client = make_client(usable({Method::Direct, Method::Pack})[0]);
  const Part column = poisoned_part("w", shape, Slice{{0, 1}, {1000, 1}});
  const auto resources = [&] {
    return std::pair(count_own("fd"), owners[0]->counter("connections_accepted"));
  };
  client.get(column);
  const auto before = resources();
  // Up to 16 threads wait for a GPU, and start as they are needed.
  const std::int64_t most_threads = count_own("task") + (into_gpu() ? 15 : 0);
  // On verbs and libfabric each call is a thousand reads.
  for (int call = 0; call < (slow() || transport() == "libfabric" ? 100 : 2000); ++call)
    client.get(column);
  EXPECT_TRUE(holds(column, 1));
  EXPECT_EQ(resources(), before);
  EXPECT_LE(count_own("task"), most_threads);
  EXPECT_TRUE(eventually([&] { return owners[0]->counter("leases") == 0; }));
}

TEST_P(Conformance, NothingIsWrittenAfterAReadIsStopped) {
  const auto owners = put_sharded(large(), "1:R", 1);
  const Part part = poisoned_part("w", large());
  for (const Method method : usable({Method::Direct, Method::Pack})) {
    // A kernel takes the whole batch at once, so there is no way to stop it part of the way.
    if (method == Method::Direct && gpu_to_gpu()) continue;
    Client client = make_client(method);
    std::atomic<bool> begun = false;
    // The read dawdles at each report, with later jobs in flight, until it has been stopped.
    const auto begin = [&](Seconds timeout) {
      begun = false;
      auto handle = client.get_async(part, {timeout, [&](auto, auto) {
                                              begun = true;
                                              std::this_thread::sleep_for(Seconds(0.2));
                                            }});
      while (!begun && !handle.done(Seconds(0.001))) {
      }
      return handle;
    };

    auto cancelled = begin(kDefaultTimeout);
    cancelled.cancel();
    EXPECT_TRUE(poison_stays(part, client));
    try {
      cancelled.wait();
      ADD_FAILURE() << "the read was not cancelled";
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::Cancelled);
      EXPECT_TRUE(error.partial());
    }

    auto timed_out = begin(kDefaultTimeout);
    EXPECT_TRUE(fails_with(ErrorCode::Timeout, {}, [&] { timed_out.wait(Seconds(0)); }));
    EXPECT_TRUE(poison_stays(part, client));

    static_cast<void>(begin(kDefaultTimeout));
    EXPECT_TRUE(poison_stays(part, client));
  }
}

TEST_P(Conformance, CancellingOneReadSparesTheOthers) {
  const auto owners = put_sharded(large(), "1:R", 1);
  Client client = make_client();
  const Part kept = poisoned_part("w", large());
  const Part dropped = poisoned_part("w", large());
  auto survivor = client.get_async(kept);
  EXPECT_THROW(
      client.get(dropped, {.progress = [](auto, auto) { throw std::range_error("stop"); }}),
      std::range_error);
  survivor.wait();
  EXPECT_TRUE(holds(kept, 1));
}

TEST_P(Conformance, AFrozenOwnerGivesATimeoutAndNoLateWrite) {
  const auto owners = put_sharded(many_slots(), "1:R", 1);
  Client client = make_client(Method::Pack);
  const Part part = poisoned_part("w", many_slots());
  std::atomic<bool> frozen = false;
  auto read = client.get_async(part, {.progress = [&](auto, auto) {
                                 if (!frozen) owners[0]->freeze();
                                 frozen = true;
                               }});
  ASSERT_TRUE(eventually([&] { return frozen.load(); }));
  EXPECT_TRUE(fails_with(ErrorCode::Timeout, {}, [&] { read.wait(Seconds(0.3)); }));
  EXPECT_TRUE(fails_with(ErrorCode::Timeout, {"'w'", "the volume at 127.0.0.1"},
                         [&] { client.get(part, {Seconds(0.2)}); }));
  poison(part);
  owners[0]->thaw();
  client.get("w", Slice{{0, 0}, {1, 1}});
  EXPECT_TRUE(is_poisoned(part));
  EXPECT_TRUE(poison_stays(part, client));
}

TEST_P(Conformance, AKilledOwnerGivesPeerLost) {
  const auto owners = put_sharded(many_slots(), "1:R", 1);
  Client client = make_client(Method::Pack);
  const Part part = poisoned_part("w", many_slots());
  EXPECT_TRUE(fails_with(ErrorCode::PeerLost, {"'w'", "127.0.0.1"}, [&] {
    client.get(part, {.progress = [&](auto, auto) { owners[0]->kill(); }});
  }));
  EXPECT_TRUE(eventually([&] { return !client.exists("w"); }));
}

TEST_P(Conformance, ALeasedReadNeedsNothingFromTheOwner) {
  if (transport() == "tcp") GTEST_SKIP() << "tcp is not one-sided: the owner sends the bytes";
  if (transport() == "ucx" && memory() == "caller") {
    GTEST_SKIP() << "UCX has the owner send it, unless a NIC can invalidate keys";
  }
  if (transport() == "libfabric" && !rdma()) GTEST_SKIP() << "its tcp provider is not one-sided";
  if (from_gpu() && !into_gpu()) GTEST_SKIP() << "the owner brings its GPU memory to the host";
  const Shape shape = {512, 768};
  const auto owner = start_owner();
  owner->run(fmt::format("share {} {} 30 -", part_text("w", shape, "1:R", 0), memory()));
  owner->run("update 1 1");
  for (const Method method : usable({Method::Direct, Method::Span})) {
    const Part part = poisoned_part("w", shape, rank_slice("4:S(1)", 1, shape));
    Subscription subscription = make_client(method).subscribe("model", {part});
    subscription.pull();
    poison(part);
    // A group votes once before it takes leases, and again before it reads.
    int votes = 0;
    const auto freeze_once_leased = [&](const std::vector<std::int64_t>& vote) {
      if (++votes == 2) {
        owner->freeze();
        EXPECT_TRUE(is_poisoned(part));
      }
      return vote;
    };
    subscription.pull({.group = freeze_once_leased, .read = {Seconds(60)}});
    EXPECT_EQ(votes, 3);
    EXPECT_TRUE(holds(part, 1));
    owner->thaw();
  }
}

TEST_P(Conformance, AReplayTouchesNoNewPage) {
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
  GTEST_SKIP() << "the sanitizer's allocator keeps taking new pages";
#endif
  if (slow() || foreign()) GTEST_SKIP() << "emulators and libraries take pages of their own";
  const Shape shape = {4096, 1024};
  const auto owner = start_owner();
  owner->run(fmt::format("share {} {} 30 -", part_text("w", shape, "1:R", 0), memory()));
  const auto faults = [&] { return std::stoll(owner->ask("page_faults")) + own_page_faults(); };
  std::uint64_t version = 0;
  for (const Method method : {Method::Direct, Method::Span, Method::Pack}) {
    const Part part = poisoned_part("w", shape, rank_slice("2:S(1)", 1, shape));
    Subscription subscription = make_client(method).subscribe("model", {part});
    // Each thread's heap and the staging slots grow during the first pulls. Whatever a pull maps or
    // allocates anew would fault in all of them.
    std::int64_t fewest = INT64_MAX;
    for (int pulls = 0; pulls < 40 && fewest > 0; ++pulls) {
      owner->run(fmt::format("update {0} {0}", ++version));
      const std::int64_t before = faults();
      subscription.pull();
      fewest = std::min<std::int64_t>(fewest, faults() - before);
    }
    EXPECT_EQ(fewest, 0) << to_string(method);
    EXPECT_TRUE(holds(part, version));
  }
}

TEST_P(Conformance, AReaderThatLostItsSlotNeverGetsAnothersBytes) {
  if (transport() == "tcp") GTEST_SKIP() << "tcp packs into the stream, and lends no slots";
  const Shape shape = {4096, 192};
  const auto owner = start_owner(kMiB);
  owner->run(fmt::format("put {} caller 1", part_text("mine", shape, "1:R", 0)));
  owner->run(fmt::format("put {} caller 2", part_text("theirs", shape, "1:R", 0)));
  const Part mine = poisoned_part("mine", shape, rank_slice("2:S(1)", 0, shape));
  const Part theirs = poisoned_part("theirs", shape, rank_slice("2:S(1)", 0, shape));
  Client other = make_client(Method::Pack);
  bool stalled = false;
  // The one slot is refilled for this reader, which then stalls until the other has had it.
  Client client = make_client(Method::Pack, kMiB);
  const Report report = client.get(mine, {.progress = [&](auto, auto) {
                                     if (!std::exchange(stalled, true)) other.get(theirs);
                                   }});
  EXPECT_TRUE(holds(mine, 1));
  EXPECT_TRUE(holds(theirs, 2));
  EXPECT_GT(report.wire_bytes, report.useful_bytes);
}

INSTANTIATE_TEST_SUITE_P(All, Conformance, ::testing::ValuesIn(all_ways()),
                         ::testing::PrintToStringParamName());

TEST(Local, PacksWhereProcessReadsAreForbidden) {
  const Registry registry;
  PeerProcess owner(registry.address(), "local");
  owner.run("put w 2000 300 1:R 0 caller 1");
  PeerProcess from_the_start(registry.address(), "local");
  from_the_start.run("forbid_process_reads");
  EXPECT_EQ(from_the_start.ask("get w 2000 300 2:S(0) 1 1"), "pack");

  PeerProcess midway(registry.address(), "local");
  EXPECT_EQ(midway.ask("get w 2000 300 2:S(0) 1 1"), "direct");
  midway.run("forbid_process_reads");
  EXPECT_EQ(midway.ask("get w 2000 300 2:S(0) 1 1"), "pack");
}

}  // namespace
}  // namespace shardwire::test
