#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "verbs/devices/address.hpp"
#include "verbs/devices/device.hpp"
#include "verbs/devices/port_choice.hpp"
#include "verbs/devices/port_request.hpp"
#include "verbs/devices/topology.hpp"

namespace shardwire::verbs {

/// A port that is in use.
struct Port {
  const Device* device = nullptr;
  std::uint32_t device_index = 0;
  std::uint8_t number = 0;
  GidEntry gid;
  PortRequest settings;
  /// How many of its lanes, to any owner, have jobs.
  std::unique_ptr<std::atomic<int>> busy_lanes = std::make_unique<std::atomic<int>>();

  /// Asks the driver, since a port's state, LID and MTU can change.
  [[nodiscard]] PortAddress address() const;
};

/// The devices and ports that a transport uses.
struct Hardware {
  std::vector<std::unique_ptr<Device>> devices;  ///< Each has a port in `ports`.
  std::vector<Port> ports;
  std::vector<std::string> report;  ///< A line for each port looked at, in use or not.
  bool lacks_requested = false;     ///< Whether an entry that names a device got no port.
  Topology topology;                ///< Empty unless there are devices to choose from.

  [[nodiscard]] std::vector<PortAddress> addresses() const;
};

/// Opens the usable ports among those that `entries` name, or among all if there are no entries.
/// Throws Unsupported if there is no device at all.
Hardware open_hardware(const std::vector<std::string>& entries);

}  // namespace shardwire::verbs
