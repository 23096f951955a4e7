// Host memory that gets other pages at the same address, while a NIC has the old ones pinned.
#include <thread>

#include "core/mapping.hpp"
#include "tests/datapath/pages_fixture.hpp"
#include "tests/datapath/remapping.hpp"

namespace shardwire::test {
namespace {

class Remapped : public OverHostTransport {
 public:
  static constexpr std::int64_t kSize = 64 * 256 * 4;

  static std::uint64_t registered(const auto& by) { return by.counters().at("regions_registered"); }

  /// Only memory that is pinned and not watched may be registered again with nothing remapped.
  static void expect_steady(const auto& by, const std::function<void()>& step) {
    step();
    const std::uint64_t before = registered(by);
    step();
    EXPECT_EQ(registered(by) > before, rdma() && !has_userfaultfd());
  }

  void remap_a_source() {
    Volume volume = make_volume();
    Share share = volume.share("model", {part});
    const auto reader = start_reader();
    reader->run("subscribe w 64 256 1:R 0");
    const auto step = [&] {
      ++version;
      share.update(version, [&] { fill(part, version); });
      EXPECT_EQ(reader->ask(fmt::format("pull {}", version)), std::to_string(version));
    };
    step();
    for (const auto& [name, remap] : kRemappings) {
      SCOPED_TRACE(name);
      share.retract();
      remap(pages->data(), kSize);
      step();
    }
    expect_steady(volume, [&] {
      map_pages(pages->data() + kSize, kSize);
      step();
    });
  }

  void remap_a_destination() {
    const auto owner = start_trainer();
    Client client = make_client();
    Subscription subscription = client.subscribe("model", {part});
    const auto step = [&] { pull_next(*owner, subscription); };
    step();
    for (const auto& [name, remap] : kRemappings) {
      SCOPED_TRACE(name);
      remap(pages->data(), kSize);
      step();
    }
    expect_steady(client, [&] {
      map_pages(pages->data() + kSize, kSize);
      step();
    });
  }

  void remap_a_worker_that_reshares() {
    const auto owner = start_trainer();
    Subscription first = make_client().subscribe("model", {part}, {.reshare = true});
    const Part out = poisoned_part("w", {64, 256});
    Subscription second = make_client().subscribe("model", {out}, {.reshare = true});
    const std::string trainer = pull_next(*owner, first).sources.at(0).source;
    for (const auto& [name, remap] : kRemappings) {
      SCOPED_TRACE(name);
      first.retract();
      remap(pages->data(), kSize);
      pull_next(*owner, first);
      EXPECT_NE(second.pull({.version = version}).sources.at(0).source, trainer);
      EXPECT_TRUE(holds(out, version));
    }
  }

  std::unique_ptr<PeerProcess> start_trainer() const {
    auto owner = start_owner();
    owner->run("share w 64 256 1:R 0 caller 30 -");
    return owner;
  }

  Report pull_next(PeerProcess& owner, Subscription& subscription) {
    owner.run(fmt::format("update {0} {0}", ++version));
    Report report = subscription.pull({.version = version});
    EXPECT_EQ(report.transport, transport());
    EXPECT_TRUE(holds(part, version));
    return report;
  }

  std::shared_ptr<Mapping> pages = Mapping::anonymous(2 * kSize);
  Part part{"w", {pages->data(), DType::Int32, {64, 256}}};
  std::uint64_t version = 0;
};

INSTANTIATE_TEST_SUITE_P(All, Remapped, ::testing::ValuesIn(host_ways()),
                         ::testing::PrintToStringParamName());

TEST_P(Remapped, ASourceServesItsNewPages) {
  remap_a_source();
}

TEST_P(Remapped, ASourceServesItsNewPagesWithUserfaultfdDenied) {
  without_userfaultfd([&] { remap_a_source(); });
}

TEST_P(Remapped, ATrainerThatRegistersEachVersionAnewDoesNotStarveAReader) {
  without_userfaultfd([&] {
    Share share = make_volume().share("model", {part});
    const auto reader = start_reader();
    reader->run("subscribe w 64 256 1:R 0");
    const std::jthread trainer([&](const std::stop_token& stop) {
      for (version = 1; !stop.stop_requested(); ++version) {
        share.update(version, [&] { fill(part, version); });
      }
    });
    std::uint64_t pulled = 0;
    for (int i = 0; i < 5; ++i) {
      const std::string answer = reader->ask(fmt::format("pull {}", pulled + 1));
      ASSERT_EQ(answer.find_first_not_of("0123456789"), std::string::npos) << answer;
      pulled = std::stoull(answer);
    }
  });
}

TEST_P(Remapped, APullFillsTheNewPages) {
  remap_a_destination();
}

TEST_P(Remapped, APullFillsTheNewPagesWithUserfaultfdDenied) {
  without_userfaultfd([&] { remap_a_destination(); });
}

TEST_P(Remapped, AWorkerResharesItsNewPages) {
  remap_a_worker_that_reshares();
}

TEST_P(Remapped, AWorkerResharesItsNewPagesWithUserfaultfdDenied) {
  without_userfaultfd([&] { remap_a_worker_that_reshares(); });
}

TEST_P(Remapped, APullFillsAFileThatWasTruncated) {
  const FileDescriptor file(::memfd_create("weights", MFD_CLOEXEC));
  ASSERT_EQ(::ftruncate(file.get(), kSize), 0);
  const Mapping of_file(kSize, PROT_READ | PROT_WRITE, MAP_SHARED, file.get());
  part.tensor.data = of_file.data();
  const auto owner = start_trainer();
  Subscription subscription = make_client().subscribe("model", {part});
  pull_next(*owner, subscription);
  ASSERT_EQ(::ftruncate(file.get(), 0), 0);
  ASSERT_EQ(::ftruncate(file.get(), kSize), 0);
  pull_next(*owner, subscription);
}

TEST_P(Remapped, AnEndpointRefusesARegionAtEitherEnd) {
  if (!rdma()) GTEST_SKIP() << "only a NIC keeps the old pages";
  if (!has_userfaultfd()) GTEST_SKIP() << "this host denies userfaultfd";
  Endpoint owner({.transport = options_on("rxe0")});
  Endpoint user({.transport = options_on("rxe1")});
  const Part other = source_part("w", {64, 256});
  const Region remapped = owner.register_memory(pages->data(), kSize, {.writable = true});
  const Region kept = user.register_memory(other.tensor.data, kSize);
  const RemoteRegion remote = user.import_region(remapped.descriptor());
  const std::vector<StridedCopy> all = {{0, 0, kSize}};
  Batch into_own = owner.prepare_read(remapped, owner.import_region(kept.descriptor()), all);
  Batch write = user.prepare_write(kept, remote, all);
  Batch read = user.prepare_read(kept, remote, all);
  for (Batch* batch : {&into_own, &write, &read}) batch->run();
  EXPECT_TRUE(holds(part, 1));
  Queue queue = user.prepare_queue({kept}, {remote});
  const auto post = [&] {
    const std::array<std::int64_t, 1> start = {0};
    queue.write({start, start, std::span(&kSize, 1)}, "done");
    queue.wait();
  };
  post();
  EXPECT_EQ(owner.notifications().size(), 1);

  map_pages(pages->data(), kSize);
  EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {"remapped"}, [&] { into_own.run(); }));
  EXPECT_TRUE(fails_with(ErrorCode::VersionRevoked, {"remapped"}, [&] { write.run(); }));
  EXPECT_TRUE(fails_with(ErrorCode::VersionRevoked, {"remapped"}, [&] { read.run(); }));
  EXPECT_TRUE(fails_with(ErrorCode::VersionRevoked, {"remapped"}, post));
  EXPECT_TRUE(owner.notifications().empty());
}

}  // namespace
}  // namespace shardwire::test
