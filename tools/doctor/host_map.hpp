#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gpu/devices.hpp"
#include "verbs/devices/topology.hpp"

namespace shardwire::tools {

/// The GPUs that this process sees, and the RDMA devices, as sysfs places them.
struct HostMap {
  struct Member {
    std::string name;
    verbs::Topology::Place place;
    std::optional<int> socket;
  };

  struct Nic : Member {
    std::optional<double> gigabits;  ///< Of its fastest active port. None if none is active.
    bool chosen = true;              ///< False if `--devices` leaves it out.
  };

  struct Gpu : Member {
    bool exports_dmabuf = false;
    /// Indexes of the nearest of the NICs that are active and chosen.
    std::vector<std::size_t> nearest;
    std::vector<std::size_t> on_its_switch;  ///< Of all NICs.
    verbs::Distance distance = verbs::Distance::Far;
  };

  /// `devices` are as in `TransportOptions`.
  static HostMap read(const std::vector<gpu::DeviceFacts>& gpus,
                      const std::vector<std::string>& devices);

  [[nodiscard]] std::vector<std::string> names_of(const std::vector<std::size_t>& indexes) const;
  /// A tree of sockets, host bridges and switches. Empty if there is no GPU and no NIC.
  [[nodiscard]] std::string draw() const;
  void print_records() const;

  std::vector<Nic> nics;
  std::vector<Gpu> gpus;
};

/// "same switch", "same host bridge" and so on.
std::string_view describe(verbs::Distance distance);

}  // namespace shardwire::tools
