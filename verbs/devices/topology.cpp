#include "verbs/devices/topology.hpp"

#include <fnmatch.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>

#include "core/fail.hpp"
#include "core/parsing.hpp"

namespace shardwire::verbs {
namespace {

namespace fs = std::filesystem;

/// Empty if the folder is missing, as in some containers.
std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator next(folder, error); next != fs::directory_iterator();
       next.increment(error)) {
    entries.push_back(next->path());
  }
  return entries;
}

/// Sysfs says -1 where the firmware or the hypervisor has not told the kernel.
std::optional<int> index_in(const fs::path& file) {
  const std::optional<int> index = to_number<int>(read_attribute(file));
  return index >= 0 ? index : std::nullopt;
}

std::map<int, std::optional<int>> read_sockets(const fs::path& system) {
  std::map<int, std::optional<int>> sockets;
  for (const fs::path& folder : entries_of(system / "node")) {
    const std::string name = folder.filename();
    const auto node = name.starts_with("node") ? to_number<int>(name.substr(4)) : std::nullopt;
    if (!node) continue;
    const std::string cpus = read_attribute(folder / "cpulist");
    sockets[*node] = index_in(system / "cpu" / fmt::format("cpu{}", split(cpus, ",-").front()) /
                              "topology/physical_package_id");
  }
  return sockets;
}

/// A device's real path names what is above it, as in devices/pci0000:17/0000:17:01.0/0000:18:00.0.
Topology::Place locate(const fs::path& link, std::optional<int> only_node) {
  Topology::Place place{.node = only_node};
  std::error_code missing;
  fs::path folder;
  for (const fs::path& name : fs::canonical(link, missing)) {
    folder /= name;
    if (::fnmatch("pci*:??", name.c_str(), 0) == 0) {
      place.host_bridge = name;
      place.route.clear();  // A host bridge may itself hang from a PCI device, as Intel's VMD does.
    } else if (::fnmatch("*:??:??.?", name.c_str(), 0) == 0) {
      place.route.push_back(folder);
      if (const auto node = index_in(folder / "numa_node")) place.node = node;
    }
  }
  return place;
}

std::optional<int> numa_node_of(const std::byte* data) {
  int node = 0;
  if (::syscall(SYS_get_mempolicy, &node, nullptr, 0UL, data, MPOL_F_NODE | MPOL_F_ADDR) != 0) {
    return std::nullopt;
  }
  return node;
}

}  // namespace

fs::path sysfs_root() {
  const char* chosen = std::getenv("SHARDWIRE_SYSFS");
  if (chosen == nullptr || *chosen == '\0') return "/sys";
  if (std::error_code error; !fs::is_directory(chosen, error)) {
    invalid("SHARDWIRE_SYSFS is '{}', which is not a folder", chosen);
  }
  return chosen;
}

std::string read_attribute(const fs::path& file) {
  std::ifstream stream(file);
  std::string line;
  std::getline(stream, line);
  return line;
}

Topology Topology::discover() {
  const fs::path root = sysfs_root();
  Topology topology;
  topology.sockets_ = read_sockets(root / "devices/system");
  std::optional<int> only_node;
  if (topology.sockets_.size() == 1) only_node = topology.sockets_.begin()->first;

  for (const fs::path& nic : entries_of(root / "class/infiniband")) {
    topology.nics_[nic.filename()] = locate(nic, only_node);
  }
  for (const fs::path& function : entries_of(root / "bus/pci/devices")) {
    const bool is_display_controller = read_attribute(function / "class").starts_with("0x03");
    if (is_display_controller) topology.gpus_[function.filename()] = locate(function, only_node);
  }
  return topology;
}

Distance Topology::to_host_memory(const std::string& nic, const std::byte* data) const {
  const auto place = nics_.find(nic);
  return place == nics_.end() ? Distance::Far : between(place->second.node, numa_node_of(data));
}

Distance Topology::to_gpu(const std::string& nic, const std::string& bus_id) const {
  if (!nics_.contains(nic) || !gpus_.contains(bus_id)) return Distance::Far;
  const Place& from = nics_.at(nic);
  const Place& to = gpus_.at(bus_id);
  if (from.route.empty() || to.route.empty()) return Distance::Far;
  // A hypervisor may put devices of several nodes on one bus, so the nodes count first.
  if (from.node == to.node && from.host_bridge == to.host_bridge) {
    return from.route.front() == to.route.front() ? Distance::SameSwitch : Distance::SameHostBridge;
  }
  return between(from.node, to.node);
}

std::optional<int> Topology::socket_of(int node) const {
  const auto found = sockets_.find(node);
  return found == sockets_.end() ? std::nullopt : found->second;
}

Distance Topology::between(std::optional<int> node, std::optional<int> other) const {
  if (!node || !other) return Distance::Far;
  if (node == other) return Distance::SameNode;
  const std::optional<int> socket = socket_of(*node);
  return socket && socket == socket_of(*other) ? Distance::SameSocket : Distance::Far;
}

}  // namespace shardwire::verbs
