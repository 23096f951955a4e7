#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>

namespace shardwire::verbs {

/// How far memory is from a NIC. The numbers are those of handshake/wire.fbs.
enum class Distance : std::uint8_t { SameSwitch = 0, SameNode = 1, Far = 2 };

/// Where the NICs and GPUs of this machine are. What it does not know is Far.
class Topology {
 public:
  struct Place {
    std::set<int> nodes;
    std::optional<std::uint64_t> root_port;  ///< Devices that share one are behind a PCIe switch.
  };

  /// Asks hwloc. Without that library, the result knows nothing.
  static Topology discover();

  /// By the NUMA node of the page at `data`, which must be resident.
  [[nodiscard]] Distance to_host_memory(const std::string& nic, const std::byte* data) const;
  [[nodiscard]] Distance to_gpu(const std::string& nic, const std::string& bus_id) const;

 private:
  /// By an RDMA device's name, or a PCI address.
  std::map<std::string, Place> places_;
};

}  // namespace shardwire::verbs
