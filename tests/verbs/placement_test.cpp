// GPU memory and the choice among NICs, through the public API and on both doubles.
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <functional>
#include <mutex>
#include <optional>

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "core/limits.hpp"
#include "gpu/devices.hpp"
#include "shardwire/shardwire.hpp"
#include "tests/gpu/double/control.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/gpu.hpp"
#include "tests/support/sysfs.hpp"
#include "tests/support/tensors.hpp"
#include "tests/verbs/on_double.hpp"
#include "verbs/verbs.hpp"

namespace shardwire::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Key;

/// Three NICs, placed around the two GPUs of the CUDA double.
class TwoSockets : Sysfs {
 public:
  TwoSockets() {
    nic::install({nic::roce_device("on_node_1", 1), nic::roce_device("on_node_0", 2),
                  nic::roce_device("by_gpu_0", 3)});
    for (const int node : {0, 1}) add_node(node, node);
    add_nic("on_node_0", "pci0000:d0/0000:d0:01.0/0000:d1:00.0", 0);
    add_nic("by_gpu_0", "pci0000:d0/0000:d0:02.0/0000:d7:00.0/0000:d8:00.0/0000:d9:00.0", 0);
    add_gpu("pci0000:d0/0000:d0:02.0/0000:d7:00.0/0000:d8:01.0/0000:da:00.0", 0);
    add_gpu("pci0000:db/0000:db:00.0", 1);
    add_nic("on_node_1", "pci0000:db/0000:db:01.0/0000:dc:00.0", 1);
  }
};

/// The devices that have read more than their probes.
std::map<std::string, std::uint64_t> busy_devices() {
  auto bytes = nic::census().bytes_read;
  std::erase_if(bytes, [](const auto& device) { return device.second < 64 * kKiB; });
  return bytes;
}

constexpr std::string_view kNotOnNode0 =
    "the kernel does not say that the memory is on NUMA node 0";

bool is_on_node_0(const Buffer& buffer) {
  int node = -1;
  ::syscall(SYS_get_mempolicy, &node, nullptr, 0UL, buffer.mapping->data(),
            MPOL_F_NODE | MPOL_F_ADDR);
  return node == 0;
}

using VerbsPlacement = OnDouble;

TEST_F(VerbsPlacement, HostMemoryUsesTheNearestNicFirstAndThenAll) {
  const TwoSockets machine;
  const Rig rig = connected_rig({{"on_node_1", "on_node_0"}, {"on_node_1", "on_node_0"}});
  const Source source = rig.publish(64 * kKiB);
  const Buffer target = rig.destination(64 * kKiB);
  if (!is_on_node_0(source) || !is_on_node_0(target)) GTEST_SKIP() << kNotOnNode0;
  ASSERT_TRUE(fills_lanes(rig, 4, 4));
  const std::uint64_t before = busy_devices()["on_node_1"];
  for (int job = 0; job < 8; ++job) rig.read_exactly(source, target, {{.run_length = 64 * kKiB}});
  EXPECT_EQ(busy_devices()["on_node_1"], before);

  nic::behave({.pace = nic::Pace::Stalled});
  std::vector<Read> reads(10);
  for (Read& read : reads) read = rig.start(source, target, {{.run_length = 64 * kKiB}});
  nic::behave({});
  for (Read& read : reads) EXPECT_FALSE(read.outcome.get().error);
  EXPECT_EQ((busy_devices()["on_node_1"] - before) / (64 * kKiB), 2);
}

TEST_F(VerbsPlacement, HostMemoryGetsACrossRailOnceItHasBeenReadMuch) {
  const Sysfs machine;
  std::vector<nic::DeviceSpec> devices;
  // Each matched rail has one end on the other socket.
  for (const auto& [name, node] : {std::pair("a0", 1), {"a1", 0}, {"b0", 0}, {"b1", 1}}) {
    const std::size_t number = devices.size();
    devices.push_back(nic::roce_device(name, number + 1, number % 2));
    devices.back().ports[0].network = 0;
    machine.add_node(node, node);
    machine.add_nic(name, fmt::format("pci0000:1{0}/0000:1{0}:00.0", number), node);
  }
  nic::install(devices);
  const Rig rig = connected_rig({{"a0", "a1"}, {"b0", "b1"}});
  const Source source = rig.publish(kMiB);
  const Buffer target = rig.destination(kMiB);
  if (!is_on_node_0(source) || !is_on_node_0(target)) GTEST_SKIP() << kNotOnNode0;
  const auto read = [&] {
    const transport::Outcome outcome =
        rig.start(source, target, {{.run_length = kMiB}}).outcome.get();
    return outcome.nic + " " + outcome.peer_nic;
  };
  for (int job = 0; job < 4; ++job) read();
  EXPECT_EQ(nic::census().queue_pairs, 2);
  EXPECT_TRUE(eventually([&] { return read() == "a1:1 b0:1"; }));
  for (int job = 0; job < 4; ++job) EXPECT_EQ(read(), "a1:1 b0:1");
  EXPECT_EQ(nic::census().queue_pairs, 2 * 2);
}

TEST_F(VerbsPlacement, EachRailHasSeveralQueuePairs) {
  for (const auto& [device, count] : {std::pair("mlx5_0", 2), std::pair("mlx5_0:qps=16", 16)}) {
    const Rig rig = connected_rig({{device}, cable_.owner});
    EXPECT_TRUE(fills_lanes(rig, count));
    EXPECT_EQ(nic::census().queue_pairs, 2 * count);
  }
  EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {"queue pairs", "1 to 16"},
                         [] { verbs::make_transport({"mlx5_0:qps=0"}); }));
}

/// The GPUs need their flush throughout, so a pull that forgets it gets wrong bytes.
class GpuDirectRdma : public OnDouble {
 public:
  void SetUp() override {
    OnDouble::SetUp();
    if (!built_with_gpu() || gpu_is_promised()) GTEST_SKIP() << "this needs the CUDA double";
    load_driver();
    gpus = cuda::control();
    behave({});
    ASSERT_TRUE(gpu::facts_of(Device::cuda()).needs_flush);
    set_log_handler([this](LogLevel level, std::string_view message) {
      const std::lock_guard lock(mutex);
      if (level == LogLevel::Warning) warnings.emplace_back(message);
    });
  }

  void TearDown() override {
    set_log_handler({});
    OnDouble::TearDown();
    if (gpus == nullptr) return;
    EXPECT_THAT(gpus->take_violations(), IsEmpty());
    EXPECT_EQ(gpus->census().bar_bytes, 0);
  }

  void behave(cuda::Behaviour behaviour) const {
    behaviour.needs_flush = true;
    gpus->behave(behaviour);
  }

  [[nodiscard]] std::uint64_t calls(const std::string& name) const {
    return gpus->census().calls[name];
  }

  /// Publishes `source`, and pulls it into `out` twice.
  static Report pull(const Part& source, const Part& out, bool require_gpu_direct = false) {
    const TransportOptions options{.transports = {"verbs"},
                                   .require_gpu_direct = require_gpu_direct};
    const Registry registry;
    Volume volume(registry.address(), {.transport = options});
    Client client(registry.address(), {options});
    Share share = volume.share("model", {source});
    share.publish(1);
    Report report;
    for (int turn = 0; turn < 2; ++turn) {
      poison(out);
      report = client.get({"model/w", out.tensor, out.slice});
      EXPECT_TRUE(holds(out, 1));
    }
    return report;
  }

  static Report pull(Storage from, Storage to, bool require_gpu_direct = false) {
    const Shape shape = {640, 1024};
    return pull(source_part("w", shape, {}, 1, from), poisoned_part("w", shape, {}, to),
                require_gpu_direct);
  }

  /// The volume and the client each stage and say why once, unless that is forbidden.
  void expect_staging(std::initializer_list<std::string_view> words) {
    EXPECT_GT(pull(Storage::Gpu, Storage::Gpu).staging_bytes, 0);
    const auto logged = std::exchange(warnings, {});
    EXPECT_EQ(logged.size(), 2);
    for (const std::string_view word : words) EXPECT_THAT(logged, ::testing::Each(HasSubstr(word)));
    EXPECT_TRUE(
        fails_with(ErrorCode::Unsupported, words, [] { pull(Storage::Gpu, Storage::Host, true); }));
    EXPECT_TRUE(
        fails_with(ErrorCode::Unsupported, words, [] { pull(Storage::Host, Storage::Gpu, true); }));
  }

  cuda::Control* gpus = nullptr;
  std::mutex mutex;
  std::vector<std::string> warnings;
};

TEST_F(GpuDirectRdma, EitherWayReadsBlocksAndChunksWithoutStaging) {
  using enum Storage;
  for (const bool dmabuf : {true, false}) {
    behave({.dmabuf = dmabuf, .peermem = !dmabuf});
    for (const auto& [from, to] :
         {std::pair(Gpu, Gpu), {Chunks, Chunks}, {Gpu, Host}, {Host, Gpu}}) {
      const Report report = pull(from, to, true);
      EXPECT_EQ(report.method, "direct");
      EXPECT_EQ(report.staging_bytes, 0);
      EXPECT_EQ(gpus->census().unflushed_writes, 0);
    }
  }
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(GpuDirectRdma, ColumnsArePackedAndSpannedInGpuMemory) {
  const Shape shape = {4096, 1024};
  const Part source = source_part("w", shape, {}, 1, Storage::Gpu);
  const Part out = poisoned_part("w", shape, Slice{{0, 0}, {4096, 640}}, Storage::Gpu);
  const int pinned = gpus->census().pinned_ranges;
  const auto read = [&](Method method, std::int64_t staging_bytes, bool strict) {
    const TransportOptions options{
        .transports = {"verbs"}, .staging_bytes = staging_bytes, .require_gpu_direct = strict};
    const Registry registry;
    Volume volume(registry.address(), {options});
    Client client(registry.address(), {options, method});
    volume.put(source);
    poison(out);
    const Report report = client.get(out);
    EXPECT_EQ(gpus->census().pinned_ranges, pinned);
    EXPECT_EQ(gpus->census().unflushed_writes, 0);
    EXPECT_TRUE(holds(out, 1));
    const auto slots = [](const Counters& end) { return end.at("staging_bytes") / (8 * kMiB); };
    return std::tuple(report.method, slots(volume.counters()), slots(client.counters()));
  };
  for (const bool strict : {false, true}) {
    EXPECT_EQ(read(Method::Auto, 15 * kMiB, strict), std::tuple("pack", 1, 0));
    EXPECT_EQ(read(Method::Span, 16 * kMiB, strict), std::tuple("span", 0, 2));
  }
  EXPECT_THAT(warnings, IsEmpty());
  EXPECT_EQ(read(Method::Auto, kMiB, true), std::tuple("direct", 0, 0));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("more than staging_bytes")));
}

TEST_F(GpuDirectRdma, ANicReadsWhatCudaIpcCannotMap) {
  const Registry registry;
  Volume volume(registry.address());
  const Part source = source_part("w", {64, 1024}, {}, 1, Storage::Gpu);
  volume.put(source);
  const Part out{"w", allocate_tensor({64, 1024}, DType::Int32, Device::cuda(1))};
  behave({.peer_access = false});
  const Report report = Client(registry.address()).get(out);
  EXPECT_TRUE(holds(out, 1));
  EXPECT_EQ(report.transport, "verbs");
  EXPECT_EQ(report.staging_bytes, 0);

  // If the owner has no NIC, staging within the host is still the best way.
  Volume plain(registry.address(), {{.transports = {"local", "tcp"}}});
  plain.put({"v", source.tensor});
  poison(out);
  EXPECT_EQ(Client(registry.address()).get({"v", out.tensor}).transport, "local");
  EXPECT_TRUE(holds(out, 1));
}

TEST_F(GpuDirectRdma, ReachesTensorsInsideAnAllocationAndSplitsLargeOnes) {
  std::vector devices{nic::roce_device("mlx5_0", 1)};
  devices[0].max_region = kMiB;
  nic::install(devices);
  const Shape shape = {500, 1001};
  for (const Storage storage : {Storage::Gpu, Storage::Chunks}) {
    const auto inside = [&](std::int64_t offset) {
      Part part{"w", blank_tensor({2048, 1024}, storage)};
      part.tensor.data = static_cast<std::int32_t*>(part.tensor.data) + offset;
      part.tensor.shape = shape;
      part.tensor.strides = {};
      return part;
    };
    const Part source = inside(700001);
    fill(source, 1);
    EXPECT_EQ(pull(source, inside(300007), true).staging_bytes, 0);
  }
}

TEST_F(GpuDirectRdma, DevicesShareOneExportAndAreProvedOnce) {
  const auto transport = verbs::make_transport({});
  const TensorView tensor = blank_tensor({1024}, Storage::Gpu);
  const auto add = [&] {
    const transport::Memory memory{
        .data = static_cast<std::byte*>(tensor.data), .size = 4 * kKiB, .device = Device::cuda()};
    return transport->register_gpu_memory(memory, transport::Access::Published);
  };
  const auto first = add();
  EXPECT_EQ(nic::census().requests, 2 * 2) << "each device reads the GPU and writes it";
  const auto exports = calls("cuMemGetHandleForAddressRange");
  const auto descriptors = count_entries("/proc/self/fd");
  const auto second = add();
  EXPECT_EQ(nic::census().requests, 2 * 2);
  EXPECT_EQ(calls("cuMemGetHandleForAddressRange"), exports + 1);
  EXPECT_EQ(count_entries("/proc/self/fd"), descriptors);
  EXPECT_EQ(std::ranges::count(nic::census().registrations, true, &nic::Registration::dmabuf), 4);
}

TEST_F(GpuDirectRdma, ANicWithoutDmabufUsesPeermem) {
  EXPECT_EQ(verbs::describe_gpu_path({"mlx5_1"}, Device::cuda()), "dmabuf, through mlx5_1");
  std::vector devices{nic::roce_device("mlx5_0", 1), nic::roce_device("mlx5_1", 2)};
  devices[1].takes_dmabuf = false;
  nic::install(devices);
  EXPECT_THAT(verbs::describe_gpu_path({}, Device::cuda()), HasSubstr("nvidia-peermem"));
}

TEST_F(GpuDirectRdma, WithNeitherWayOrNoRoomItStages) {
  behave({.dmabuf = false, .peermem = false});
  expect_staging({"dmabuf", "modprobe nvidia-peermem"});
  behave({.bar_bytes = kMiB});
  expect_staging({"BAR1"});
}

TEST_F(GpuDirectRdma, APairThatRegistersButCarriesNothingIsCaught) {
  for (const bool reads : {false, true}) {
    std::vector devices{nic::roce_device("mlx5_0", 1), nic::roce_device("mlx5_1", 2)};
    devices[1].reads_gpus = reads;
    devices[1].writes_gpus = !reads;
    const std::string_view fault = reads ? "mlx5_1 cannot write" : "mlx5_1 cannot read";
    nic::install({devices[1]});
    expect_staging({fault, "ACS"});

    nic::install(devices);
    EXPECT_EQ(pull(Storage::Gpu, Storage::Gpu, true).nics, "mlx5_0:1");
    EXPECT_THAT(std::exchange(warnings, {}), ElementsAre(HasSubstr(fault), HasSubstr(fault)));
  }
}

TEST_F(GpuDirectRdma, MemoryThatIsNotFitForRdmaIsStagedAlone) {
  const std::shared_ptr<void> unfit = allocate_chunks(kMiB, {.for_nic = false});
  const Part source{"w", {.data = unfit.get(), .dtype = DType::Int32, .shape = {64, 64}}};
  fill(source, 1);
  EXPECT_EQ(pull(source, poisoned_part("w", {64, 64}, {}, Storage::Gpu)).method, "pack");
  EXPECT_THAT(warnings, ElementsAre(AllOf(HasSubstr("not fit"), HasSubstr("expandable_segments"))));
}

TEST_F(GpuDirectRdma, AGpuUsesOnlyItsNearestNics) {
  const TwoSockets machine;
  EXPECT_EQ(verbs::describe_gpu_path({}, Device::cuda(0)), "dmabuf, through by_gpu_0");
  EXPECT_EQ(verbs::describe_gpu_path({"on_node_1", "on_node_0"}, Device::cuda(0)),
            "dmabuf, through on_node_0");
  EXPECT_EQ(verbs::describe_gpu_path({}, Device::cuda(1)), "dmabuf, through on_node_1");
  const Shape shape = {3 * 1024, 1024};
  pull(source_part("w", shape, {}, 1, Storage::Gpu), poisoned_part("w", shape));
  EXPECT_THAT(busy_devices(), ElementsAre(Key("by_gpu_0")));
}

/// A reader and an owner with three rails each, and a source on the GPU that one of them is near.
class NearestRail : public GpuDirectRdma {
 public:
  struct Scene {
    TwoSockets machine;
    Rig rig{{}};
    TensorView tensor = blank_tensor({16 * 1024}, Storage::Gpu);
    Source source{{.registration =
                       rig.owner->register_gpu_memory({.data = static_cast<std::byte*>(tensor.data),
                                                       .size = 64 * kKiB,
                                                       .device = Device::cuda()},
                                                      transport::Access::Published)}};
    Buffer target = rig.destination(64 * kKiB);

    /// Makes a new channel, and starts a read on it. Channels start on each rail in turn.
    Read start(const std::function<void(const Deadline&)>& before_late_answer = {}) {
      const Deadline deadline(Seconds(60));
      const Connected connected = connect(*rig.reader, rig.owner, deadline, before_late_answer);
      rig.owner_state = connected.owner_state;
      rig.channel = connected.channel;
      const std::vector regions{
          transport::RegionDescription{1, 64 * kKiB, source.registration->describe()}};
      source.remote = rig.channel->import(regions, deadline).at(0);
      return rig.start(source, target, {{.run_length = 64 * kKiB}});
    }
  };
};

TEST_F(NearestRail, IsOpenedForTheFirstJobAndNoOtherIs) {
  Scene scene;
  const int before = nic::census().calls[nic::Call::CreateQueuePair];
  for (int turn = 0; turn < 3; ++turn) EXPECT_FALSE(scene.start().outcome.get().error);
  EXPECT_THAT(busy_devices(), ElementsAre(Key("by_gpu_0")));
  EXPECT_EQ(nic::census().calls[nic::Call::CreateQueuePair] - before, 2 * (1 + 2 + 2));
}

TEST_F(NearestRail, AJobThatWaitsForItCanBeCancelled) {
  Scene scene;
  std::vector<std::optional<ErrorCode>> codes;
  for (int turn = 0; turn < 3; ++turn) {
    Read read = scene.start([](const Deadline& deadline) {
      deadline.sleep(Seconds(60));
      deadline.fail_timeout("in a test");
    });
    scene.rig.channel->cancel(read.id);
    codes.push_back(code_of(read.outcome.get()));
  }
  EXPECT_GE(std::ranges::count(codes, ErrorCode::Cancelled), 2);
}

void never_answer(const Deadline& deadline) {
  deadline.fail_timeout("in a test");
}

TEST_F(NearestRail, OfTheDestinationIsDoneWithoutIfTheOwnerDoesNotOpenIt) {
  Scene scene;
  scene.target.registration = scene.rig.reader->register_gpu_memory(
      scene.source.registration->memory(), transport::Access::Destination);
  scene.source.mapping = scene.target.mapping;
  scene.source.registration = scene.rig.owner->register_memory(
      {.data = scene.source.mapping->data(), .size = 64 * kKiB}, transport::Access::Published);
  for (int turn = 0; turn < 3; ++turn) {
    EXPECT_FALSE(scene.start(never_answer).outcome.get().error);
    EXPECT_TRUE(scene.rig.channel->healthy());
  }
  EXPECT_EQ(busy_devices().size(), 3);
  gpu::flush_remote_writes(Device::cuda());
}

TEST_F(NearestRail, OfTheSourceTakesANewChannelIfTheOwnerDoesNotOpenIt) {
  Scene scene;
  std::vector<std::optional<ErrorCode>> codes;
  for (int turn = 0; turn < 3; ++turn) {
    codes.push_back(code_of(scene.start(never_answer).outcome.get()));
    EXPECT_EQ(scene.rig.channel->healthy(), !codes.back());
  }
  EXPECT_EQ(std::ranges::count(codes, ErrorCode::PeerLost), 2);
  EXPECT_THAT(busy_devices(), ElementsAre(Key("by_gpu_0")));
}

TEST_F(NearestRail, AJobThatNeedsKeysForWithdrawnMemoryIsRevoked) {
  Scene scene;
  nic::set_port_state("by_gpu_0", IBV_PORT_DOWN);
  scene.rig.connect();
  const std::vector regions{
      transport::RegionDescription{1, 64 * kKiB, scene.source.registration->describe()}};
  scene.source.remote = scene.rig.channel->import(regions, Deadline(Seconds(60))).at(0);
  scene.source.registration.reset();
  Read read = scene.rig.start(scene.source, scene.target, {{.run_length = 64 * kKiB}});
  EXPECT_EQ(code_of(read.outcome.get()), ErrorCode::VersionRevoked);
}

TEST_F(NearestRail, IsDoneWithoutIfItIsDead) {
  Scene scene;
  nic::set_port_state("by_gpu_0", IBV_PORT_DOWN);
  for (int turn = 0; turn < 3; ++turn) EXPECT_FALSE(scene.start().outcome.get().error);
  EXPECT_THAT(busy_devices(), ElementsAre(Key("on_node_0")));
}

}  // namespace
}  // namespace shardwire::test
