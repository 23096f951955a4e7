// Two hosts of eight GPUs and eight NICs, on both doubles and through the public API.
#include <algorithm>
#include <cerrno>
#include <chrono>
#include <climits>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "core/limits.hpp"
#include "core/tensor/tensor.hpp"
#include "gpu/devices.hpp"
#include "shardwire/shardwire.hpp"
#include "tests/gpu/double/control.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/gpu.hpp"
#include "tests/support/peer_process.hpp"
#include "tests/support/sysfs.hpp"
#include "tests/support/tensors.hpp"
#include "tests/verbs/double/nic.hpp"
#include "tests/verbs/rig.hpp"
#include "verbs/handshake/timeouts.hpp"
#include "verbs/handshake/wire.hpp"

namespace shardwire::test {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr int kPerHost = EightGpuHost::kGpus;
constexpr int kTrainers = 0;
constexpr int kWorkers = 1;
constexpr int kNowhere = 99;
Shape weight_shape() {
  return {256, 1024};
}
constexpr std::uint64_t kBytes = kMiB;
constexpr Seconds kLongerThanAnyStall{120};
constexpr Seconds kBrief{0.01};

enum class Fabric : std::uint8_t { Connected, IsolatedRails };

/// One process stands for all, so the GPUs and NICs are numbered on through the second host.
int number_of(int host, int index) {
  return (host * kPerHost) + index;
}

std::string nic_of(int host, int index) {
  return EightGpuHost::nic_name(number_of(host, index));
}

std::string port_of(int host, int index) {
  return nic_of(host, index) + ":1";
}

Part part_on(int host, int gpu, const std::string& key, const Shape& shape,
             const AnySlice& slice = {}) {
  const Device device = Device::cuda(number_of(host, gpu));
  return {key, allocate_tensor(local_shape(slice, shape), DType::Int32, device), slice, shape};
}

TransportOptions options_on(int host, bool require_gpu_direct = true) {
  TransportOptions options{
      .transports = {"verbs"}, .staging_bytes = 8 * kMiB, .require_gpu_direct = require_gpu_direct};
  for (int index = 0; index < kPerHost; ++index) options.devices.push_back(nic_of(host, index));
  return options;
}

std::set<std::string> devices_with_gpu_memory() {
  std::set<std::string> devices;
  for (const nic::Registration& held : nic::census().registrations) {
    if (held.on_gpu) devices.insert(held.device);
  }
  return devices;
}

/// A trainer and a worker, with one tensor each.
struct Pair {
  Pair(int from_gpu, int to_gpu, bool require_gpu_direct = true)
      : volume(registry.address(), {options_on(kTrainers, require_gpu_direct)}),
        client(registry.address(), {options_on(kWorkers, require_gpu_direct)}),
        source(part_on(kTrainers, from_gpu, "w", weight_shape())),
        out(part_on(kWorkers, to_gpu, "w", weight_shape())) {}

  Report pull() {
    ++version;
    share.update(version, [&] { fill(source, version); });
    Report report = subscription.pull({.min_version = version});
    EXPECT_TRUE(holds(out, version));
    return report;
  }

  Registry registry;
  Volume volume;
  Client client;
  Part source;
  Part out;
  Share share = volume.share("model", {source});
  Subscription subscription = client.subscribe("model", {out});
  std::uint64_t version = 0;
};

class TwoHosts : public ::testing::Test {
 public:
  void SetUp() override {
    if (!built_with_gpu() || gpu_is_promised()) GTEST_SKIP() << "this needs the CUDA double";
    ::setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15", 1);
    // The double fails a READ that reaches nobody by itself, so no test waits for these.
    const Seconds ample = kLongerThanAnyStall;
    verbs::timeouts() = {.probe = ample,
                         .only_probe = ample,
                         .answer = ample,
                         .keys = ample,
                         .trial = ample,
                         .first_refusal = ample};
    load_driver();
    cuda::control()->behave({.needs_flush = true});
    for (int index = 0; index < kPerHost; ++index) {
      const int number = number_of(kWorkers, index);
      sysfs_.add_gpu(sysfs_.gpu_path(number), EightGpuHost::socket_of(index));
      sysfs_.add_nic(nic_of(kWorkers, index), sysfs_.nic_path(number),
                     EightGpuHost::socket_of(index));
    }
    set_log_handler([this](LogLevel level, std::string_view message) {
      const std::lock_guard lock(mutex_);
      if (level == LogLevel::Warning) warnings_.emplace_back(message);
    });
  }

  void TearDown() override {
    set_log_handler({});
    if (IsSkipped()) return;
    EXPECT_THAT(nic::census().violations, IsEmpty());
    EXPECT_THAT(cuda::control()->take_violations(), IsEmpty());
    EXPECT_TRUE(eventually([] { return nic::census().objects == 0; }));
  }

  /// Each rail is a subnet. `change` sees every NIC, by its number.
  static void install(Fabric fabric,
                      const std::function<void(int, nic::DeviceSpec&)>& change = {}) {
    std::vector<nic::DeviceSpec> devices;
    std::vector<nic::Place> gpus;
    for (const int host : {kTrainers, kWorkers}) {
      for (int index = 0; index < kPerHost; ++index) {
        nic::DeviceSpec device = nic::roce_device(nic_of(host, index), host + 1, index);
        device.place = gpus.emplace_back(nic::Place{host, EightGpuHost::socket_of(index), index});
        if (fabric == Fabric::Connected) device.ports[0].network = 0;
        if (change) change(number_of(host, index), device);
        devices.push_back(device);
      }
    }
    ASSERT_TRUE(eventually([] { return nic::census().objects == 0; }));
    nic::install(devices, gpus);
  }

  std::vector<std::string> take_warnings() {
    const std::lock_guard lock(mutex_);
    return std::exchange(warnings_, {});
  }

 private:
  EightGpuHost sysfs_;
  std::mutex mutex_;
  std::vector<std::string> warnings_;
};

/// One layer of Llama 70B with every dimension divided by 16, and how vLLM splits it over 8 GPUs.
/// The runs of o_proj and down_proj are 256 and 896 bytes long.
struct Weight {
  std::string key;
  Shape shape;
  std::string in_worker;
};

std::vector<Weight> llama_layer() {
  return {{"input_layernorm", {512}, "8:R"},  {"q_proj", {512, 512}, "8:S(0)"},
          {"k_proj", {64, 512}, "8:S(0)"},    {"v_proj", {64, 512}, "8:S(0)"},
          {"o_proj", {512, 512}, "8:S(1)"},   {"gate_proj", {1792, 512}, "8:S(0)"},
          {"up_proj", {1792, 512}, "8:S(0)"}, {"down_proj", {512, 1792}, "8:S(1)"}};
}

/// FSDP on the eight GPUs of one host, and TP8 on those of the other.
struct Job {
  Job() {
    TransportOptions trainer = options_on(kTrainers, false);
    // An owner that is short of slots takes one back from a slow reader, which then reads it twice.
    trainer.staging_bytes = 64 * kMiB;
    for (int rank = 0; rank < kPerHost; ++rank) {
      for (const auto& [key, shape, in_worker] : llama_layer()) {
        held[rank].push_back(
            part_on(kTrainers, rank, key, shape, rank_slice("8:S(0)", rank, shape)));
        wanted[rank].push_back(
            part_on(kWorkers, rank, key, shape, rank_slice(in_worker, rank, shape)));
      }
      volumes.emplace_back(registry.address(), VolumeOptions{trainer});
      clients.emplace_back(registry.address(), ClientOptions{options_on(kWorkers, false)});
      shares.push_back(
          volumes.back().share("model", held[rank], {.rank = rank, .world_size = kPerHost}));
      subscriptions.push_back(clients.back().subscribe("model", wanted[rank]));
    }
  }

  /// The workers' reports.
  std::vector<Report> sync(std::uint64_t version) {
    for (int rank = 0; rank < kPerHost; ++rank) {
      shares[rank].update(version, [&] {
        for (std::uint64_t seed = 10 * version; const Part& part : held[rank]) fill(part, seed++);
      });
    }
    std::vector<Report> reports;
    for (int rank = 0; rank < kPerHost; ++rank) {
      const std::uint64_t before = cuda::control()->census().host_traffic;
      reports.push_back(subscriptions[rank].pull({.min_version = version}));
      gpus_host_traffic += cuda::control()->census().host_traffic - before;
      for (std::uint64_t seed = 10 * version; const Part& part : wanted[rank]) {
        EXPECT_TRUE(holds(part, seed++)) << part.key << " of worker " << rank;
      }
      useful_bytes += reports.back().useful_bytes;
    }
    return reports;
  }

  Registry registry;
  std::map<int, std::vector<Part>> held;
  std::map<int, std::vector<Part>> wanted;
  std::deque<Volume> volumes;
  std::deque<Client> clients;
  std::vector<Share> shares;
  std::vector<Subscription> subscriptions;
  std::uint64_t useful_bytes = 0;
  std::uint64_t gpus_host_traffic = 0;  ///< Of all GPUs, during the pulls.
};

TEST_F(TwoHosts, FromFsdpToTp8NoByteCrossesASwitchASocketOrHostMemory) {
  install(Fabric::Connected);
  Job job;
  for (const std::uint64_t version : {1, 2}) {
    for (int rank = 0; const Report& report : job.sync(version)) {
      EXPECT_THAT(report.method, AllOf(HasSubstr("direct"), HasSubstr("pack")));
      EXPECT_EQ(report.nics, port_of(kWorkers, rank++));
      EXPECT_EQ(std::ranges::count(report.peer_nics, '+'), kPerHost - 1);
    }
  }
  const nic::Census census = nic::census();
  EXPECT_EQ(census.at_readers, nic::Crossings{.all = job.useful_bytes});
  EXPECT_EQ(census.at_owners, nic::Crossings{.all = job.useful_bytes});
  RecordProperty("gpus_host_traffic", std::to_string(job.gpus_host_traffic));
  EXPECT_LT(job.gpus_host_traffic, job.useful_bytes / 20)
      << "kernels exchange only their tables and fingerprints with the host";
  for (int index = 0; index < kPerHost; ++index) {
    EXPECT_EQ(census.bytes_served.at(nic_of(kTrainers, index)), job.useful_bytes / kPerHost);
  }
  EXPECT_LE(census.queue_pairs, 2 * 2 * kPerHost * kPerHost) << "two for each owner, at each end";
  EXPECT_THAT(take_warnings(), IsEmpty());
}

TEST_F(TwoHosts, OnIsolatedRailsOnlyTheWorkersEndIsFar) {
  install(Fabric::IsolatedRails);
  Job job;
  job.sync(1);
  const nic::Census census = nic::census();
  EXPECT_EQ(census.at_owners, nic::Crossings{.all = job.useful_bytes});
  EXPECT_EQ(census.at_readers.host_memory, 0);
  EXPECT_GT(census.at_readers.root_complex, census.at_readers.sockets);
  EXPECT_GT(census.at_readers.sockets, 0);
  // Probes go on in the background, and an owner keeps its end of the last until the next offer.
  EXPECT_LE(census.lone_queue_pairs, kPerHost * kPerHost);
  EXPECT_TRUE(eventually([] {
    const nic::Census now = nic::census();
    return now.queue_pairs - now.lone_queue_pairs <= 2 * 2 * kPerHost * kPerHost;
  }));
  const std::vector<std::string> warnings = take_warnings();
  EXPECT_EQ(warnings.size(), kPerHost) << "one for each worker";
  EXPECT_THAT(warnings, ::testing::Each(HasSubstr("isolates its rails")));
}

TEST_F(TwoHosts, AWorkerLearnsOnceThatRailsAreIsolated) {
  install(Fabric::IsolatedRails);
  const Registry registry;
  std::deque<Volume> volumes;
  Client client(registry.address(), {options_on(kWorkers)});
  const auto start = std::chrono::steady_clock::now();
  for (int gpu = 1; gpu < kPerHost; ++gpu) {
    const std::string key = std::to_string(gpu);
    volumes.emplace_back(registry.address(), VolumeOptions{options_on(kTrainers)})
        .put(part_on(kTrainers, gpu, key, {64, 1024}));
    EXPECT_EQ(client.get(part_on(kWorkers, 0, key, {64, 1024})).nics, port_of(kWorkers, gpu));
  }
  // On a slow machine, each second may add a probe in the background.
  const Seconds taken = std::chrono::steady_clock::now() - start;
  EXPECT_GE(nic::census().unanswered, 1);
  EXPECT_LE(nic::census().unanswered, 2 + (2 * static_cast<int>(taken.count())));
}

TEST_F(TwoHosts, GpuMemoryIsRegisteredWithItsNearestNicAloneAndReportsNameIt) {
  install(Fabric::Connected);
  Pair pair(1, 6);
  const Report report = pair.pull();
  EXPECT_THAT(devices_with_gpu_memory(), ElementsAre(nic_of(kTrainers, 1), nic_of(kWorkers, 6)));
  EXPECT_EQ(report.sources.at(0).nics, "mlx5_14:1");
  EXPECT_EQ(report.sources.at(0).peer_nics, "mlx5_1:1");
  EXPECT_THAT(pair.subscription.explain(),
              AllOf(::testing::ContainsRegex("method +nics +peer_nics +useful"),
                    ::testing::ContainsRegex("direct +mlx5_14:1 +mlx5_1:1 ")));
}

TEST_F(TwoHosts, AProcessWithSeveralGpusUsesTheNicOfEach) {
  install(Fabric::Connected);
  const Registry registry;
  Volume volume(registry.address(), {options_on(kTrainers)});
  Client client(registry.address(), {options_on(kWorkers)});
  std::vector<Part> sources;
  std::vector<Part> outs;
  for (const auto& [from, to] : {std::pair(0, 2), {5, 2}, {5, 7}}) {
    const std::string key = fmt::format("w{}{}", from, to);
    sources.push_back(part_on(kTrainers, from, key, weight_shape()));
    outs.push_back(part_on(kWorkers, to, key, weight_shape()));
  }
  for (std::uint64_t seed = 0; const Part& part : sources) fill(part, ++seed);
  Share share = volume.share("model", sources);
  share.publish(1);
  client.subscribe("model", outs).pull();
  for (std::uint64_t seed = 0; const Part& part : outs) EXPECT_TRUE(holds(part, ++seed));
  EXPECT_EQ(nic::census().at_readers, nic::Crossings{.all = 3 * kBytes});
  EXPECT_EQ(nic::census().at_owners, nic::Crossings{.all = 3 * kBytes});
}

TEST_F(TwoHosts, FarNicsThatCannotReachGpusCostNothing) {
  install(Fabric::Connected, [](int number, nic::DeviceSpec& device) {
    const bool is_used = number == number_of(kTrainers, 1) || number == number_of(kWorkers, 6);
    device.reaches_far_gpus = false;
    device.takes_dmabuf = device.reads_gpus = is_used;
  });
  EXPECT_EQ(Pair(1, 6).pull().method, "direct");
  EXPECT_EQ(nic::census().at_readers, nic::Crossings{.all = kBytes});
  EXPECT_THAT(take_warnings(), IsEmpty());
}

TEST_F(TwoHosts, TheNextNicStandsInForANearestThatFailsItsTrial) {
  install(Fabric::Connected, [](int number, nic::DeviceSpec& device) {
    device.reads_gpus = number != number_of(kTrainers, 1);
    device.writes_gpus = number != number_of(kWorkers, 6);
  });
  const Report report = Pair(1, 6).pull();
  EXPECT_EQ(report.peer_nics, port_of(kTrainers, 0));
  EXPECT_EQ(report.nics, port_of(kWorkers, 7));
  EXPECT_THAT(take_warnings(),
              ElementsAre(HasSubstr("mlx5_1 cannot read"), HasSubstr("mlx5_14 cannot write")));
}

TEST_F(TwoHosts, ANearestNicThatIsLostIsDoneWithoutUntilItComesBack) {
  for (const auto& [host, index] : {std::pair(kTrainers, 1), {kWorkers, 6}}) {
    install(Fabric::Connected);
    Pair pair(1, 6);
    const auto is_nearest = [](const Report& report) {
      return report.peer_nics == port_of(kTrainers, 1) && report.nics == port_of(kWorkers, 6);
    };
    EXPECT_TRUE(is_nearest(pair.pull()));
    // One goes down, and the other stays active but reaches nobody.
    if (host == kTrainers) nic::set_port_state(nic_of(host, index), IBV_PORT_DOWN);
    if (host == kWorkers) nic::set_network(nic_of(host, index), kNowhere);
    const Report report = pair.pull();
    EXPECT_FALSE(is_nearest(report));
    EXPECT_EQ(report.method, "direct");
    nic::set_port_state(nic_of(host, index), IBV_PORT_ACTIVE);
    nic::set_network(nic_of(host, index), 0);
    EXPECT_TRUE(eventually([&] { return is_nearest(pair.pull()); }));
  }
}

TEST_F(TwoHosts, ANicThatWasDownAtRegistrationGetsItsKeysLater) {
  install(Fabric::Connected);
  Pair pair(1, 6);
  nic::set_port_state(nic_of(kTrainers, 1), IBV_PORT_DOWN);
  pair.share.close();
  pair.source = part_on(kTrainers, 1, "w", weight_shape());
  pair.share = pair.volume.share("model", {pair.source});
  EXPECT_EQ(pair.pull().peer_nics, port_of(kTrainers, 0));
  nic::set_port_state(nic_of(kTrainers, 1), IBV_PORT_ACTIVE);
  EXPECT_TRUE(eventually([&] { return pair.pull().peer_nics == port_of(kTrainers, 1); }));
}

TEST_F(TwoHosts, AnOwnerAddsKeysForTheOnlyRailThatAReaderHas) {
  install(Fabric::IsolatedRails);
  const Registry registry;
  Volume volume(registry.address(), {options_on(kTrainers)});
  const Part source = part_on(kTrainers, 1, "w", weight_shape());
  fill(source, 1);
  volume.put(source);
  TransportOptions options = options_on(kWorkers);
  options.devices = {nic_of(kWorkers, 6)};
  const Part out = part_on(kWorkers, 6, "w", weight_shape());
  EXPECT_EQ(Client(registry.address(), {options}).get(out).peer_nics, port_of(kTrainers, 6));
  EXPECT_TRUE(holds(out, 1));
  EXPECT_EQ(nic::census().at_owners, (nic::Crossings{kBytes, kBytes, kBytes, 0}));
}

/// The two transports alone, with a tensor on the trainers' GPU 1 and one on the workers' GPU 6.
struct Ends {
  explicit Ends(const Cable& cable = {options_on(kWorkers).devices, options_on(kTrainers).devices})
      : rig(cable) {}

  static std::unique_ptr<transport::Registration> pin(transport::Transport& end, const Part& part,
                                                      transport::Access access) {
    const transport::Memory memory{.data = static_cast<std::byte*>(part.tensor.data),
                                   .size = kMiB,
                                   .device = device_of(part.tensor.data)};
    return end.register_gpu_memory(memory, access);
  }

  [[nodiscard]] verbs::KeyReply ask(std::uint64_t region, std::uint32_t device) const {
    const verbs::Offer offer{.keys = {{region, device}}};
    return verbs::decode_answer(rig.owner->accept(encode(offer)).answer).keys.at(0);
  }

  [[nodiscard]] bool gets_keys(std::uint32_t device) const {
    return eventually([&] { return ask(id, device).chunks.size() == 1; });
  }

  Rig rig;
  Part from = part_on(kTrainers, 1, "w", weight_shape());
  Part to = part_on(kWorkers, 6, "w", weight_shape());
  Source source{{.registration = pin(*rig.owner, from, transport::Access::Published)}};
  Buffer target{.registration = pin(*rig.reader, to, transport::Access::Destination)};
  std::uint64_t id = verbs::decode_region(source.registration->describe()).id;
};

TEST_F(TwoHosts, AnOwnerGivesKeysOnlyForWhatItPublishes) {
  install(Fabric::Connected);
  const Ends ends;
  const auto unpublished = Ends::pin(*ends.rig.owner, ends.from, transport::Access::Destination);
  EXPECT_TRUE(ends.gets_keys(2));
  for (const std::uint64_t other : {ends.id + 1, ends.id + 2}) {
    EXPECT_TRUE(ends.ask(other, 2).is_gone);
    EXPECT_THAT(ends.ask(other, 1).chunks, IsEmpty());
  }
  EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {"device 8"},
                         [&] { std::ignore = ends.ask(ends.id, kPerHost); }));
}

TEST_F(TwoHosts, NothingAtTheOwnerWaitsForATrialThatAReaderAskedFor) {
  install(Fabric::Connected);
  Ends ends;
  const Bytes description = ends.source.registration->describe();
  nic::behave({.pace = nic::Pace::Stalled});
  for (const std::uint32_t device : {2, 3, 2}) EXPECT_TRUE(ends.ask(ends.id, device).is_pending);
  EXPECT_TRUE(eventually([] { return nic::census().unfinished == 1; }));
  EXPECT_TRUE(ends.ask(ends.id, 2).is_pending);
  EXPECT_EQ(ends.ask(ends.id, 1).chunks.size(), 1);
  EXPECT_EQ(ends.source.registration->describe(), description);
  EXPECT_NE(Ends::pin(*ends.rig.owner, ends.from, transport::Access::Published), nullptr);
  ends.source.registration.reset();
  EXPECT_TRUE(ends.ask(ends.id, 2).is_gone);
  EXPECT_EQ(nic::census().unfinished, 1) << "the trial is still in progress";
  // The transport goes away while the trials end.
  nic::behave({});
}

TEST_F(TwoHosts, ATrialThatTimedOutIsRepeated) {
  install(Fabric::Connected);
  verbs::timeouts().first_refusal = kBrief;
  const Ends ends;
  verbs::timeouts().trial = kBrief;
  nic::behave({.pace = nic::Pace::Stalled});
  EXPECT_TRUE(eventually([&] {
    const verbs::KeyReply reply = ends.ask(ends.id, 2);
    return !reply.is_pending && reply.chunks.empty();
  }));
  verbs::timeouts().trial = kLongerThanAnyStall;
  nic::behave({});
  EXPECT_TRUE(ends.gets_keys(2));
}

TEST_F(TwoHosts, ANicThatWasDownWhenAskedForKeysGetsThemLater) {
  install(Fabric::Connected);
  verbs::timeouts().first_refusal = kBrief;
  const Ends ends;
  nic::set_port_state(nic_of(kTrainers, 2), IBV_PORT_DOWN);
  EXPECT_TRUE(eventually([&] {
    const verbs::KeyReply reply = ends.ask(ends.id, 2);
    return !reply.is_pending && reply.chunks.empty();
  }));
  nic::set_port_state(nic_of(kTrainers, 2), IBV_PORT_ACTIVE);
  EXPECT_TRUE(ends.gets_keys(2));
}

TEST_F(TwoHosts, KeysThatEitherEndHadNoRoomForAreAskedForAgain) {
  // The only rail is far from the owner's GPU, and then from the reader's.
  for (const Cable& cable :
       {Cable{{nic_of(kWorkers, 6)}, {nic_of(kTrainers, 1), nic_of(kTrainers, 6)}},
        Cable{{nic_of(kWorkers, 1), nic_of(kWorkers, 6)}, {nic_of(kTrainers, 1)}}}) {
    install(Fabric::IsolatedRails);
    verbs::timeouts().first_refusal = kBrief;
    Ends ends(cable);
    fill(ends.from, 1);
    ends.rig.connect();
    const std::vector regions{
        transport::RegionDescription{1, kMiB, ends.source.registration->describe()}};
    ends.source.remote = ends.rig.channel->import(regions, Deadline(kLongerThanAnyStall)).at(0);
    const auto read = [&] {
      return ends.rig.start(ends.source, ends.target, {{.run_length = kMiB}}).outcome.get();
    };
    nic::inject(nic::Call::RegisterMemory, 0, ENOMEM, INT_MAX);
    EXPECT_TRUE(read().needs_staging);
    nic::inject(nic::Call::RegisterMemory, 0, 0, 0);
    EXPECT_TRUE(eventually([&] { return !read().error; }));
    gpu::flush_remote_writes(device_of(ends.to.tensor.data));
    EXPECT_TRUE(holds(ends.to, 1));
  }
}

TEST_F(TwoHosts, WhereNoRailReachesBothGpusTheFarEndIsStaged) {
  install(Fabric::IsolatedRails,
          [](int /*number*/, nic::DeviceSpec& device) { device.reaches_far_gpus = false; });
  {
    Pair pair(1, 6, false);
    for (int turn = 0; turn < 2; ++turn) EXPECT_EQ(pair.pull().peer_nics, port_of(kTrainers, 1));
    EXPECT_EQ(nic::census().at_owners, nic::Crossings{.all = 2 * kBytes});
    EXPECT_EQ(nic::census().at_readers.host_memory, 2 * kBytes);
    EXPECT_LE(nic::census().queue_pairs, 2 * 3);
    EXPECT_THAT(take_warnings(), Contains(HasSubstr("staging")));
  }
  EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {"require_gpu_direct", "no rail"},
                         [] { Pair(1, 6).pull(); }));
  EXPECT_EQ(Pair(6, 6).pull().staging_bytes, 0);
}

TEST_F(TwoHosts, AnOwnerStagesAGpuThatNoRailReaches) {
  install(Fabric::IsolatedRails,
          [](int /*number*/, nic::DeviceSpec& device) { device.reaches_far_gpus = false; });
  nic::set_network(nic_of(kTrainers, 1), kNowhere);
  EXPECT_EQ(Pair(1, 6, false).pull().method, "pack");
  EXPECT_EQ(nic::census().at_owners.host_memory, kBytes);
}

TEST_F(TwoHosts, ADeviceThatHasFailedDoesNotKeepHostMemoryFromTheOthers) {
  install(Fabric::Connected);
  const Registry registry;
  std::deque<Volume> volumes;
  while (volumes.size() < kPerHost) {
    volumes.emplace_back(registry.address(), VolumeOptions{options_on(kTrainers)});
  }
  Client client(registry.address(), {options_on(kWorkers)});
  nic::kill_device(nic_of(kTrainers, 2));
  nic::kill_device(nic_of(kWorkers, 3));
  // First queue pairs take the rails in turn, so these meet each of the two.
  for (int owner = 0; owner < kPerHost; ++owner) {
    const std::string key = std::to_string(owner);
    volumes[owner].put(source_part(key, {16, 1024}));
    const Part out = poisoned_part(key, {16, 1024});
    client.get(out);
    EXPECT_TRUE(holds(out, 1));
  }
}

}  // namespace
}  // namespace shardwire::test
