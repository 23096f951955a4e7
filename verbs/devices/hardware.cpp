#include "verbs/devices/hardware.hpp"

#include <algorithm>
#include <map>
#include <span>
#include <utility>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace shardwire::verbs {
namespace {

std::vector<PortRequest> parse_requests(const std::vector<std::string>& entries) {
  std::vector<PortRequest> requests;
  for (const std::string& entry : entries) {
    PortRequest request = parse_port_request(entry);
    const auto overlaps = [&](const PortRequest& other) {
      return other.device == request.device &&
             (!other.port || !request.port || other.port == request.port);
    };
    if (std::ranges::any_of(requests, overlaps)) {
      invalid("RDMA device '{}' names a port that an earlier entry names too", entry);
    }
    requests.push_back(std::move(request));
  }
  return requests;
}

std::string describe(const Port& port) {
  const PortAddress address = port.address();
  return fmt::format("{}: GID index {}, MTU {}, {} scatter entries, {} READs in flight",
                     format_address(address), port.gid.index,
                     128U << static_cast<unsigned>(address.mtu), port.device->limits().max_sge_rd,
                     port.device->limits().max_qp_init_rd_atom);
}

class PortFinder {
 public:
  PortFinder() {
    int count = 0;
    list_.reset(driver().get_device_list(&count));
    if (!list_ || count <= 0) {
      fail(ErrorCode::Unsupported,
           "this machine has no RDMA device; if it has a NIC, load its kernel driver and "
           "ib_uverbs, install ibverbs-providers, and pass /dev/infiniband into any container");
    }
    for (ibv_device* device : std::span(list_.get(), count))
      present_[device_name(*device)] = device;
  }

  [[nodiscard]] std::vector<std::string> names() const {
    std::vector<std::string> names;
    names.reserve(present_.size());
    for (const auto& [name, device] : present_) names.push_back(name);
    return names;
  }

  /// Whether the request got any port.
  bool add(const PortRequest& request) {
    const std::size_t ports_before = hardware_.ports.size();
    try {
      add_ports(open(request.device), request);
    } catch (const Error& error) {
      refuse(request.device, error);
    }
    const bool served = hardware_.ports.size() > ports_before;
    if (!hardware_.devices.empty() && !in_use(*hardware_.devices.back())) {
      hardware_.devices.pop_back();
    }
    return served;
  }

  Hardware take() { return std::move(hardware_); }

 private:
  std::uint32_t open(const std::string& name) {
    auto& devices = hardware_.devices;
    const auto opened = std::ranges::find(devices, name, &Device::name);
    if (opened != devices.end()) return opened - devices.begin();
    const auto found = present_.find(name);
    if (found == present_.end()) {
      fail(ErrorCode::Unsupported, "there is no such device; this machine has {}",
           join(names(), ", "));
    }
    devices.push_back(std::make_unique<Device>(found->second));
    return devices.size() - 1;
  }

  void add_ports(std::uint32_t device_index, const PortRequest& request) {
    const Device& device = *hardware_.devices[device_index];
    const std::uint8_t count = device.limits().phys_port_cnt;
    if (request.port > count) {
      fail(ErrorCode::Unsupported, "there is no port {}; it has {}", *request.port, count);
    }
    for (int number = request.port.value_or(1); number <= request.port.value_or(count); ++number) {
      Port port{.device = &device,
                .device_index = device_index,
                .number = static_cast<std::uint8_t>(number),
                .settings = request};
      try {
        port.gid = choose_gid(device.inspect_port(port.number), request);
        hardware_.report.push_back(describe(port));
        hardware_.ports.push_back(std::move(port));
      } catch (const Error& error) {
        refuse(fmt::format("{}:{}", device.name(), number), error);
      }
    }
  }

  [[nodiscard]] bool in_use(const Device& device) const {
    return std::ranges::find(hardware_.ports, &device, &Port::device) != hardware_.ports.end();
  }

  void refuse(const std::string& name, const Error& error) {
    hardware_.report.push_back(fmt::format("{} is not usable: {}", name, error.what()));
  }

  Handle<ibv_device*> list_;
  std::map<std::string, ibv_device*> present_;
  Hardware hardware_;
};

}  // namespace

PortAddress Port::address() const {
  const ibv_port_attr port = device->query_port(number);
  return {.name = fmt::format("{}:{}", device->name(), number),
          .device = device_index,
          .active = port.state == IBV_PORT_ACTIVE,
          .fabric = gid.fabric,
          .gid = gid.gid,
          .lid = port.lid,
          .needs_global_route = (port.flags & IBV_QPF_GRH_REQUIRED) != 0,
          .mtu = port.active_mtu,
          .max_message = port.max_msg_sz};
}

std::vector<PortAddress> Hardware::addresses() const {
  std::vector<PortAddress> all;
  all.reserve(ports.size());
  for (const Port& port : ports) all.push_back(port.address());
  return all;
}

Hardware open_hardware(const std::vector<std::string>& entries) {
  const std::vector<PortRequest> requests = parse_requests(entries);
  PortFinder finder;
  bool lacks_requested = false;
  for (const PortRequest& request : requests) lacks_requested |= !finder.add(request);
  if (requests.empty()) {
    for (const std::string& name : finder.names()) finder.add({.device = name});
  }
  Hardware hardware = finder.take();
  hardware.lacks_requested = lacks_requested;
  if (hardware.devices.size() > 1) hardware.topology = Topology::discover();
  return hardware;
}

}  // namespace shardwire::verbs
