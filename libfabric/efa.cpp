#include <algorithm>
#include <filesystem>

#include "libfabric/libfabric.hpp"
#include "verbs/devices/port_request.hpp"
#include "verbs/devices/topology.hpp"

namespace shardwire::libfabric {

bool has_efa(const std::vector<std::string>& devices) {
  std::error_code absent;
  for (const auto& entry :
       std::filesystem::directory_iterator(verbs::sysfs_root() / "class/infiniband", absent)) {
    const auto names_it = [&](const std::string& device) {
      return verbs::parse_port_request(device).device == entry.path().filename();
    };
    if (verbs::read_attribute(entry.path() / "device/vendor") == "0x1d0f" &&
        (devices.empty() || std::ranges::any_of(devices, names_it))) {
      return true;
    }
  }
  return false;
}

}  // namespace shardwire::libfabric
