// Distances between NICs, GPUs and memory, on made-up sysfs trees.
#include "verbs/devices/topology.hpp"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <gmock/gmock.h>

#include "tests/support/errors.hpp"
#include "tests/support/sysfs.hpp"

namespace shardwire::test {
namespace {

using verbs::Distance;
using verbs::Topology;

/// The distance from each of the eight NICs, as a digit.
std::string distances_to(const Topology& topology, int gpu) {
  std::string row;
  for (int nic = 0; nic < EightGpuHost::kGpus; ++nic) {
    row += std::to_string(
        static_cast<int>(topology.to_gpu(EightGpuHost::nic_name(nic), EightGpuHost::bus_id(gpu))));
  }
  return row;
}

TEST(VerbsTopology, TellsSwitchesHostBridgesNodesAndSocketsApart) {
  const EightGpuHost host;
  const Topology topology = Topology::discover();
  EXPECT_EQ(distances_to(topology, 0), "01224444");
  EXPECT_EQ(distances_to(topology, 3), "22104444");
  EXPECT_EQ(distances_to(topology, 6), "44442201");
  EXPECT_EQ(topology.gpus().size(), 8);
  EXPECT_EQ(topology.nics().size(), 8);
}

TEST(VerbsTopology, ASwitchMayHoldSeveralPairs) {
  const EightGpuHost host(2);
  EXPECT_EQ(distances_to(Topology::discover(), 5), "44440022");
}

TEST(VerbsTopology, NodesOfOneSocketAreNearerThanAnotherSocket) {
  const Sysfs host;
  host.add_gpu("pci0000:40/0000:40:01.0/0000:41:00.0", 1);
  for (const int node : {0, 1, 2}) host.add_node(node, node / 2);
  host.write("devices/system/node/node3/cpulist", "\n");
  host.add_nic("near", "pci0000:00/0000:00:01.0/0000:01:00.0", 0);
  host.add_nic("far", "pci0000:80/0000:80:01.0/0000:81:00.0", 2);
  const Topology topology = Topology::discover();
  EXPECT_EQ(topology.to_gpu("near", "0000:41:00.0"), Distance::SameSocket);
  EXPECT_EQ(topology.to_gpu("far", "0000:41:00.0"), Distance::Far);
  EXPECT_EQ(topology.socket_of(3), std::nullopt);
}

TEST(VerbsTopology, OnAFlatBusTheNodesDecide) {
  const Sysfs guest;
  for (const int node : {0, 1}) guest.add_node(node, node);
  guest.add_gpu("pci0000:00/0000:00:04.0", 1);
  guest.add_nic("far", "pci0000:00/0000:00:05.0", 0);
  guest.add_nic("near", "pci0000:00/0000:00:06.0", 1);
  const Topology topology = Topology::discover();
  EXPECT_EQ(topology.to_gpu("near", "0000:00:04.0"), Distance::SameHostBridge);
  EXPECT_EQ(topology.to_gpu("far", "0000:00:04.0"), Distance::Far);
}

TEST(VerbsTopology, WithoutNodesThePciTreeDecides) {
  const Sysfs guest;
  guest.add_node(0, 0);
  guest.add_gpu("pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:00.0/0000:13:00.0", -1);
  guest.add_nic("near", "pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:01.0/0000:14:00.0", -1);
  guest.add_nic("hyper_v", "LNXSYSTM:00/VMBUS:01/0000-3130/pci0101:00/0101:00:00.0", -1);
  EXPECT_EQ(Topology::discover().to_gpu("hyper_v", "0000:13:00.0"), Distance::SameNode)
      << "a machine with one node has everything on it";
  guest.add_node(1, 1);
  const Topology topology = Topology::discover();
  EXPECT_EQ(topology.to_gpu("near", "0000:13:00.0"), Distance::SameSwitch);
  EXPECT_EQ(topology.to_gpu("hyper_v", "0000:13:00.0"), Distance::Far);
}

TEST(VerbsTopology, FindsSubfunctionsAndCopesWithNoPciParent) {
  const EightGpuHost host;
  host.add_nic("subfunction", host.nic_path(2) / "mlx5_core.sf.2", 0);
  host.add_nic("rxe0", "virtual", -1);
  const Topology topology = Topology::discover();
  EXPECT_EQ(topology.to_gpu("subfunction", EightGpuHost::bus_id(2)), Distance::SameSwitch);
  EXPECT_EQ(topology.to_gpu("rxe0", EightGpuHost::bus_id(2)), Distance::Far);
  EXPECT_EQ(topology.to_gpu("unknown", EightGpuHost::bus_id(2)), Distance::Far);
  EXPECT_EQ(topology.to_gpu("mlx5_0", "0000:ff:00.0"), Distance::Far);
}

TEST(VerbsTopology, HostMemoryIsOnTheNodeOfItsPage) {
  const std::byte data{1};
  int node = -1;
  ::syscall(SYS_get_mempolicy, &node, nullptr, 0UL, &data, MPOL_F_NODE | MPOL_F_ADDR);
  if (node != 0) GTEST_SKIP() << "the kernel does not say that the memory is on NUMA node 0";
  const EightGpuHost host;
  const Topology topology = Topology::discover();
  EXPECT_EQ(topology.to_host_memory("mlx5_3", &data), Distance::SameNode);
  EXPECT_EQ(topology.to_host_memory("mlx5_4", &data), Distance::Far);
  EXPECT_EQ(topology.to_host_memory("mlx5_3", nullptr), Distance::Far);
}

TEST(VerbsTopology, AnEmptySysfsKnowsNothingAndAMissingOneIsRefused) {
  const Sysfs host;
  EXPECT_EQ(distances_to(Topology::discover(), 0), "44444444");
  std::filesystem::remove(host.root());
  EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {"SHARDWIRE_SYSFS", "not a folder"},
                         [] { Topology::discover(); }));
}

}  // namespace
}  // namespace shardwire::test
