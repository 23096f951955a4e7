#include "verbs/devices/topology.hpp"

#include <dlfcn.h>
#include <hwloc.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <memory>

#include "core/fail.hpp"
#include "core/log.hpp"

namespace shardwire::verbs {
namespace {

struct Hwloc {
  template <class Function>
  Function entry(const char* name) const {
    void* found = library != nullptr ? ::dlsym(library, name) : nullptr;
    if (found == nullptr) {
      fail(ErrorCode::Unsupported, "install hwloc 2.1 or later (on Debian: libhwloc15)");
    }
    return reinterpret_cast<Function>(found);
  }

  void* library = ::dlopen("libhwloc.so.15", RTLD_NOW | RTLD_LOCAL);
  // NOLINTBEGIN(bugprone-macro-parentheses): the argument is the name of a member.
#define SHARDWIRE_HWLOC(name) \
  decltype(&hwloc_##name) name = entry<decltype(&hwloc_##name)>("hwloc_" #name)
  SHARDWIRE_HWLOC(topology_init);
  SHARDWIRE_HWLOC(topology_set_components);
  SHARDWIRE_HWLOC(topology_set_flags);
  SHARDWIRE_HWLOC(topology_set_io_types_filter);
  SHARDWIRE_HWLOC(topology_load);
  SHARDWIRE_HWLOC(topology_destroy);
  SHARDWIRE_HWLOC(get_obj_by_depth);
  SHARDWIRE_HWLOC(bitmap_next);
#undef SHARDWIRE_HWLOC
  // NOLINTEND(bugprone-macro-parentheses)
};

using Places = std::map<std::string, Topology::Place>;

void collect_places(const Hwloc& hwloc, const hwloc_obj& object, Topology::Place place,
                    Places& places) {
  if (object.nodeset != nullptr) {
    place.nodes.clear();
    for (int node = -1; (node = hwloc.bitmap_next(object.nodeset, node)) >= 0;) {
      place.nodes.insert(node);
    }
  } else if (object.type == HWLOC_OBJ_BRIDGE) {
    if (!place.root_port && object.attr->bridge.upstream_type == HWLOC_OBJ_BRIDGE_PCI) {
      place.root_port = object.gp_index;
    }
  } else if (object.type == HWLOC_OBJ_PCI_DEVICE) {
    const auto& pci = object.attr->pcidev;
    places[fmt::format("{:04x}:{:02x}:{:02x}.{:x}", pci.domain, pci.bus, pci.dev, pci.func)] =
        place;
  } else if (object.type == HWLOC_OBJ_OS_DEVICE && object.name != nullptr) {
    places[object.name] = place;
  }
  for (const hwloc_obj* child : {object.first_child, object.io_first_child}) {
    for (; child != nullptr; child = child->next_sibling) {
      collect_places(hwloc, *child, place, places);
    }
  }
}

Places ask_hwloc() {
  const Hwloc hwloc;
  hwloc_topology_t machine = nullptr;
  if (hwloc.topology_init(&machine) != 0) fail_system("start hwloc");
  const std::unique_ptr<hwloc_topology, decltype(hwloc.topology_destroy)> owned(
      machine, hwloc.topology_destroy);
  // Sysfs has all that is needed. These would start GPU drivers, dial X servers or move the thread.
  for (const char* component : {"cuda", "gl", "levelzero", "nvml", "opencl", "rsmi", "x86"}) {
    hwloc.topology_set_components(machine, HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST, component);
  }
  // A NIC may be attached to a CPU socket that this process is not allowed to run on.
  hwloc.topology_set_flags(machine, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED);
  hwloc.topology_set_io_types_filter(machine, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
  if (hwloc.topology_load(machine) != 0) fail_system("read the machine's topology");
  Places places;
  collect_places(hwloc, *hwloc.get_obj_by_depth(machine, 0, 0), {}, places);
  return places;
}

/// -1 if the kernel will not say.
int numa_node_of(const std::byte* data) {
  int node = -1;
  ::syscall(SYS_get_mempolicy, &node, nullptr, 0UL, data, MPOL_F_NODE | MPOL_F_ADDR);
  return node;
}

}  // namespace

Topology Topology::discover() {
  Topology topology;
  try {
    topology.places_ = ask_hwloc();
  } catch (const Error& error) {
    static OnceLog once;
    once.log("hwloc", LogLevel::Info,
             fmt::format("using all RDMA devices alike, near or far: {}", error.what()));
  }
  return topology;
}

Distance Topology::to_host_memory(const std::string& nic, const std::byte* data) const {
  const auto place = places_.find(nic);
  const bool near = place != places_.end() && place->second.nodes.contains(numa_node_of(data));
  return near ? Distance::SameNode : Distance::Far;
}

Distance Topology::to_gpu(const std::string& nic, const std::string& bus_id) const {
  if (!places_.contains(nic) || !places_.contains(bus_id)) return Distance::Far;
  const Place& from = places_.at(nic);
  const Place& to = places_.at(bus_id);
  if (from.root_port && from.root_port == to.root_port) return Distance::SameSwitch;
  const bool near =
      std::ranges::any_of(from.nodes, [&](int node) { return to.nodes.contains(node); });
  return near ? Distance::SameNode : Distance::Far;
}

}  // namespace shardwire::verbs
