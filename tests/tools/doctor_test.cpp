// The doctor's map and advice, on made-up sysfs trees.
#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include <filesystem>

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "core/text.hpp"
#include "tests/support/sysfs.hpp"
#include "tests/tools/command_assertions.hpp"
#include "tools/doctor/advice.hpp"

namespace shardwire::test {
namespace {

namespace fs = std::filesystem;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

/// The registers of one function that the doctor reads.
struct Registers {
  std::uint16_t device_control = 0x2930;
  std::uint16_t acs_control = 0;
  std::uint16_t ats_control = 0;

  /// Laid out by the PCIe specification, with other capabilities before those that matter.
  [[nodiscard]] std::string config() const {
    std::string bytes(4096, '\0');
    const auto put = [&](std::size_t offset, std::uint32_t value) {
      for (unsigned i = 0; i < 4; ++i) bytes[offset + i] = static_cast<char>(value >> (8 * i));
    };
    put(0x34, 0x40);
    put(0x40, 0x6801);  // Power management.
    put(0x68, 0x0010);  // PCI Express.
    put(0x70, device_control);
    put(0x100, 0x1480'0001);  // Error reporting.
    put(0x148, 0xf240'000f);  // ATS.
    put(0x14c, static_cast<std::uint32_t>(ats_control) << 16U);
    put(0xf24, 0x0001'000d);  // ACS.
    put(0xf28, (static_cast<std::uint32_t>(acs_control) << 16U) | 0x5fU);
    return bytes;
  }
};

/// Starts with nothing wrong.
class TunedHost : public EightGpuHost {
 public:
  explicit TunedHost(int gpus_per_switch = 1) : EightGpuHost(gpus_per_switch) {
    for (int index = 0; index < kGpus; ++index) {
      for (fs::path path : {gpu_path(index), nic_path(index)}) {
        for (; path.has_parent_path(); path = path.parent_path()) {
          set(path, "config", Registers().config());
          set_link(path, "max", "32.0", 16);
          set_link(path, "current", "32.0", 16);
        }
      }
      set(nic_path(index), "iommu_group/type", "identity\n");
      set(nic_path(index), "sriov_totalvfs", "16\n");
      set_port(index, "4: ACTIVE");
      set_bar1(index, 0x20'0000'0000);
      gpus.push_back(
          {.device = Device::cuda(index), .bus_id = bus_id(index), .exports_dmabuf = true});
    }
  }

  void set(const fs::path& path, const std::string& file, std::string_view content) const {
    write("devices" / path / file, content);
  }

  void set_link(const fs::path& path, const std::string& which, const char* speed,
                int lanes) const {
    set(path, which + "_link_speed", fmt::format("{} GT/s PCIe\n", speed));
    set(path, which + "_link_width", fmt::format("{}\n", lanes));
  }

  void set_port(int nic, const std::string& state) const {
    const fs::path port = nic_path(nic) / "infiniband" / nic_name(nic) / "ports/1";
    set(port, "state", state + '\n');
    set(port, "rate", "400 Gb/sec (4X NDR)\n");
  }

  void set_bar1(int gpu, std::uint64_t bytes) const {
    constexpr std::uint64_t kStart = 0x2000'0000'0000;
    set(gpu_path(gpu), "resource",
        fmt::format("0x00000000a8000000 0x00000000a8ffffff 0x0000000000040200\n"
                    "{:#018x} {:#018x} 0x000000000014220c\n",
                    kStart, kStart + bytes - 1));
  }

  std::vector<gpu::DeviceFacts> gpus;
};

/// As "cause: place, place", with a question mark for what could not be checked.
std::vector<std::string> advice_for(const std::vector<gpu::DeviceFacts>& gpus,
                                    const std::vector<std::string>& devices = {}) {
  std::vector<std::string> lines;
  for (const tools::Advice& advice : tools::advise(tools::HostMap::read(gpus, devices))) {
    if (advice.cause == "memlock") continue;  // That is this process's real limit.
    lines.push_back(
        fmt::format("{}{} {}", advice.cause, advice.checked ? ':' : '?', join(advice.where, ", ")));
  }
  return lines;
}

TEST(DoctorAdvice, ATunedHostNeedsNone) {
  for (const int gpus_per_switch : {1, 2}) {
    const TunedHost host(gpus_per_switch);
    EXPECT_THAT(advice_for(host.gpus), IsEmpty());
  }
}

TEST(DoctorAdvice, AcsCountsOnlyWhereItRedirectsBetweenAGpuAndItsNic) {
  const TunedHost host;
  const auto set_acs = [&](const fs::path& port, std::uint16_t control) {
    host.set(port, "config", Registers{.acs_control = control}.config());
  };
  set_acs(host.gpu_path(0).parent_path().parent_path().parent_path(), 0x1d);
  set_acs(host.gpu_path(1).parent_path(), 0x01);
  EXPECT_THAT(advice_for(host.gpus), IsEmpty()) << "a root port, and source validation alone";
  set_acs(host.gpu_path(2).parent_path(), 0x1d);
  set_acs(host.nic_path(3).parent_path(), 0x5d);
  EXPECT_THAT(advice_for(host.gpus), ElementsAre("acs: 0000:32:04.0, 0000:33:07.0"));
  for (const int nic : {2, 3}) {
    host.set(host.nic_path(nic), "config", Registers{.ats_control = 0x8000}.config());
  }
  EXPECT_THAT(advice_for(host.gpus), ElementsAre("acs: 0000:32:04.0"))
      << "ATS helps where the port lets translated requests pass";
}

TEST(DoctorAdvice, SaysThatAcsNeedsRootAndSurvivesADeadPort) {
  const TunedHost host;
  host.set(host.nic_path(5).parent_path(), "config", Registers().config().substr(0, 64));
  host.set(host.nic_path(6).parent_path(), "config", std::string(4096, '\xff'));
  host.set(host.nic_path(7), "config", std::string(4096, '\xff'));
  EXPECT_THAT(advice_for(host.gpus), ElementsAre("acs? cuda:5"));
}

TEST(DoctorAdvice, NamesIommuTranslation) {
  const TunedHost host;
  host.set(host.nic_path(0), "iommu_group/type", "DMA\n");
  host.set(host.nic_path(1), "iommu_group/type", "DMA-FQ\n");
  fs::remove(host.root() / "devices" / host.nic_path(2) / "iommu_group/type");
  fs::remove_all(host.root() / "devices" / host.nic_path(3) / "iommu_group");
  EXPECT_THAT(advice_for(host.gpus), ElementsAre("iommu: mlx5_0, mlx5_1", "iommu? mlx5_2"));
}

TEST(DoctorAdvice, SaysWhyAGpuHasNoNicOnItsSwitch) {
  TunedHost host;
  host.gpus.resize(4);
  host.set_port(0, "1: DOWN");
  fs::remove(host.root() / "class/infiniband/mlx5_2");
  EXPECT_THAT(
      advice_for(host.gpus, {"mlx5_0", "mlx5_3:1:qps=4"}),
      ElementsAre("near_nic_down: mlx5_0 for cuda:0", "near_nic_left_out: mlx5_1 for cuda:1",
                  "far_nic: cuda:2 (same host bridge)"));
}

TEST(DoctorAdvice, NamesGpusThatShareANic) {
  const TunedHost host(2);
  host.set_port(3, "2: INIT");
  EXPECT_THAT(advice_for(host.gpus), ElementsAre("shared_nic: mlx5_2 for cuda:2 and cuda:3"));
}

TEST(DoctorAdvice, NamesSlowLinksButNotIdleGpus) {
  const TunedHost host;
  host.set_link(host.gpu_path(0), "current", "2.5", 16);
  host.set_link(host.nic_path(0), "current", "Unknown", 0);
  EXPECT_THAT(advice_for(host.gpus), IsEmpty());
  host.set_link(host.gpu_path(1), "current", "2.5", 8);
  host.set_link(host.gpu_path(2).parent_path().parent_path(), "current", "16.0", 16);
  host.set_link(host.nic_path(3), "current", "8.0", 16);
  host.set_link(host.nic_path(4), "current", "16.0", 16);
  host.set_link(host.nic_path(4).parent_path(), "max", "16.0", 16);
  EXPECT_THAT(advice_for(host.gpus),
              ElementsAre("degraded_link: cuda:1 has 2.5 GT/s x8 of 32 GT/s x16, switch "
                          "0000:22:00.0 has 16 GT/s x16 of 32 GT/s x16, mlx5_3 has 8 GT/s x16 of "
                          "32 GT/s x16",
                          "slow_slot: mlx5_4 gets 252 of 400 Gb/s from 16 GT/s x16"));
}

TEST(DoctorAdvice, WantsDmabufOrPeermemAndALargeBar) {
  TunedHost host;
  host.gpus[1].exports_dmabuf = false;
  host.set_bar1(2, 256 << 20);
  EXPECT_THAT(advice_for(host.gpus),
              ElementsAre("no_gpu_direct: cuda:1", HasSubstr("bar1: cuda:2 has 256")));
  host.write("module/nvidia_peermem/version", "580.65.06\n");
  EXPECT_THAT(advice_for(host.gpus), ElementsAre(HasSubstr("bar1")));
}

TEST(DoctorAdvice, WantsRelaxedOrderingInPhysicalFunctions) {
  const TunedHost host;
  for (const int nic : {0, 1}) {
    host.set(host.nic_path(nic), "config", Registers{.device_control = 0x2920}.config());
  }
  fs::remove(host.root() / "devices" / host.nic_path(1) / "sriov_totalvfs");
  EXPECT_THAT(advice_for(host.gpus), ElementsAre("relaxed_ordering: mlx5_0"));
}

TEST(DoctorMap, DrawsAGuestThatHidesItsTopology) {
  const Sysfs guest;
  guest.add_gpu("pci0000:00/0000:00:04.0", -1);
  guest.add_nic("mlx5_0", "pci0000:00/0000:00:05.0", -1);
  guest.add_nic("rxe0", "virtual", -1);
  guest.write("class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE\n");
  guest.write("class/infiniband/mlx5_0/ports/1/rate", "100 Gb/sec (4X EDR)\n");
  const std::vector<gpu::DeviceFacts> gpus{
      {.device = Device::cuda(0), .bus_id = "0000:00:04.0", .exports_dmabuf = true},
      {.device = Device::cuda(1), .bus_id = "0000:00:09.0", .exports_dmabuf = true}};
  EXPECT_EQ(tools::HostMap::read(gpus, {}).draw(),
            "map      unknown NUMA node\n"
            "           host bridge pci0000:00\n"
            "             cuda:0  0000:00:04.0    nearest: mlx5_0 (same host bridge)\n"
            "             mlx5_0  0000:00:05.0    100 Gb/s\n"
            "         with no known PCI device\n"
            "           cuda:1      nearest: mlx5_0 (far or unknown)\n"
            "           rxe0        down\n");
  EXPECT_THAT(advice_for(gpus),
              ElementsAre("far_nic? cuda:0 (same host bridge), cuda:1 (far or unknown)"));
}

TEST(DoctorMap, DrawsEachSocketBridgeAndSwitchOnce) {
  const TunedHost host;
  EXPECT_THAT(
      tools::HostMap::read(host.gpus, {}).draw(),
      HasSubstr("               mlx5_3  0000:a3:00.0  32 GT/s x16  400 Gb/s\n"
                "         socket 1, NUMA node 1\n"
                "           host bridge pci0000:12\n"
                "             switch 0000:24:00.0\n"
                "               cuda:4  0000:de:00.0  32 GT/s x16  nearest: mlx5_4 (same switch)\n"
                "               mlx5_4  0000:a4:00.0  32 GT/s x16  400 Gb/s\n"
                "             switch 0000:25:00.0\n"));
}

TEST(DoctorCommand, NamesAMemlockLimitThatBinds) {
  const TunedHost host;
  const CommandResult result = Command({"doctor", "--transport", "tcp"}, [] {
                                 const rlimit limit{65536, 65536};
                                 ::setrlimit(RLIMIT_MEMLOCK, &limit);
                                 ::prctl(PR_CAPBSET_DROP, CAP_IPC_LOCK);
                               }).wait();
  EXPECT_EQ(result.status, 0) << "advice is no failure";
  EXPECT_THAT(result.out, HasSubstr("lock too little memory"));
  EXPECT_THAT(result.out, HasSubstr("ulimit -l unlimited"));
  fs::remove_all(host.root() / "class");
  EXPECT_THAT(run_command({"doctor", "--transport", "tcp"}).out, Not(HasSubstr("problem")));
}

TEST(DoctorCommand, PrintsTheMapAndTheAdviceOfItsGpus) {
#ifdef SHARDWIRE_CUDA_DOUBLE
  const TunedHost host;
  host.set(host.nic_path(1).parent_path(), "config", Registers{.acs_control = 0x1d}.config());
  const std::string text = run_on_gpu_double({"doctor", "--transport", "tcp"}).out;
  EXPECT_THAT(text, HasSubstr("cuda:1  0000:db:00.0  32 GT/s x16  nearest: mlx5_1 (same switch)"));
  EXPECT_THAT(text, ::testing::ContainsRegex("problem +ACS.*0000:31:03.0.*remedy.*setpci"));

  std::map<std::string, Fields> lines;
  for (Fields& line : run_on_gpu_double({"doctor", "--transport", "tcp", "--json"}).records()) {
    lines[line["type"] + ' ' + line["device"] + line["cause"]] = line;
  }
  EXPECT_EQ(lines["gpu_place cuda:1"]["nearest"], R"(["mlx5_1"])");
  EXPECT_EQ(lines["gpu_place cuda:1"]["switch"], lines["nic_place mlx5_1"]["switch"]);
  EXPECT_EQ(lines["nic_place mlx5_7"]["socket"], "1");
  EXPECT_EQ(lines["advice acs"]["where"], R"(["0000:31:03.0"])");
  EXPECT_EQ(lines["advice acs"]["checked"], "true");
#else
  GTEST_SKIP() << "this build has no GPU support";
#endif
}

}  // namespace
}  // namespace shardwire::test
