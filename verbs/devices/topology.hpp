#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace shardwire::verbs {

/// How far memory is from a NIC, nearest first. The numbers are those of handshake/wire.fbs.
enum class Distance : std::uint8_t {
  SameSwitch = 0,  ///< Below one root port, so that only PCIe switches lie between.
  SameHostBridge = 1,
  SameNode = 2,
  SameSocket = 3,  ///< On two NUMA nodes of one CPU.
  Far = 4,         ///< Across sockets, or unknown.
};

/// /sys, or the folder that SHARDWIRE_SYSFS names in its place.
std::filesystem::path sysfs_root();

/// The first line of a file of sysfs. Empty if it cannot be read.
std::string read_attribute(const std::filesystem::path& file);

/// Where the NICs and GPUs of this machine are. What it does not know is Far.
class Topology {
 public:
  /// A device with no PCI parent, such as Soft-RoCE's, has no host bridge and no route.
  struct Place {
    std::string host_bridge;  ///< As in "pci0000:17".
    /// The folders of the PCI functions from the root port down to the device itself.
    std::vector<std::filesystem::path> route;
    std::optional<int> node;
  };
  using Places = std::map<std::string, Place>;

  /// Reads sysfs.
  static Topology discover();

  /// By the NUMA node of the page at `data`, which must be resident. SameNode at best.
  [[nodiscard]] Distance to_host_memory(const std::string& nic, const std::byte* data) const;
  [[nodiscard]] Distance to_gpu(const std::string& nic, const std::string& bus_id) const;

  /// By the RDMA device's name.
  [[nodiscard]] const Places& nics() const { return nics_; }
  /// By PCI address. It has every display controller, whether CUDA shows it or not.
  [[nodiscard]] const Places& gpus() const { return gpus_; }
  /// None for a node with no processors.
  [[nodiscard]] std::optional<int> socket_of(int node) const;

 private:
  [[nodiscard]] Distance between(std::optional<int> node, std::optional<int> other) const;

  Places nics_;
  Places gpus_;
  std::map<int, std::optional<int>> sockets_;  ///< By NUMA node.
};

}  // namespace shardwire::verbs
