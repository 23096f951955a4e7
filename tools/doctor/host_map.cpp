#include "tools/doctor/host_map.hpp"

#include <algorithm>
#include <array>
#include <map>

#include <fmt/core.h>

#include "core/parsing.hpp"
#include "core/printable.hpp"
#include "core/text.hpp"
#include "tools/cli/record.hpp"
#include "tools/doctor/pci_function.hpp"
#include "verbs/devices/port_request.hpp"

namespace shardwire::tools {
namespace {

using verbs::Distance;

std::optional<double> fastest_active_port(const std::string& nic) {
  std::optional<double> fastest;
  std::error_code missing;
  const auto ports = verbs::sysfs_root() / "class/infiniband" / nic / "ports";
  for (const auto& port : std::filesystem::directory_iterator(ports, missing)) {
    if (verbs::read_attribute(port.path() / "state") != "4: ACTIVE") continue;
    const std::string rate = verbs::read_attribute(port.path() / "rate");
    fastest =
        std::max(fastest.value_or(0), to_number<double>(split(rate, " ").front()).value_or(0));
  }
  return fastest;
}

std::optional<std::string> address_of(const HostMap::Member& member) {
  if (member.place.route.empty()) return std::nullopt;
  return member.place.route.back().filename();
}

/// The upstream port of the switch that is next to the CPU.
std::optional<std::string> switch_of(const HostMap::Member& member) {
  if (member.place.route.size() < 3) return std::nullopt;
  return member.place.route[1].filename();
}

std::optional<std::string> link_of(const HostMap::Member& member) {
  if (member.place.route.empty()) return std::nullopt;
  const auto link = PciFunction(member.place.route.back()).link();
  return link ? std::optional(link->text()) : std::nullopt;
}

/// What it is drawn under, from the top.
std::vector<std::string> headings_of(const HostMap::Member& member) {
  if (member.place.route.empty()) return {"with no known PCI device"};
  std::string node = "unknown NUMA node";
  if (member.place.node) node = fmt::format("NUMA node {}", *member.place.node);
  if (member.socket) node = fmt::format("socket {}, {}", *member.socket, node);
  std::vector headings{node, "host bridge " + member.place.host_bridge};
  if (const auto port = switch_of(member)) headings.push_back("switch " + *port);
  return headings;
}

Record record_of(std::string_view type, const HostMap::Member& member) {
  const std::string& bridge = member.place.host_bridge;
  return Record::of_type(type)
      .add("device", member.name)
      .add("address", address_of(member))
      .add("socket", member.socket)
      .add("numa_node", member.place.node)
      .add("host_bridge", bridge.empty() ? std::nullopt : std::optional(bridge))
      .add("switch", switch_of(member))
      .add("link", link_of(member));
}

}  // namespace

std::string_view describe(Distance distance) {
  static constexpr std::array<std::string_view, 5> kWords{
      "same switch", "same host bridge", "same NUMA node", "same socket", "far or unknown"};
  return kWords.at(static_cast<std::size_t>(distance));
}

HostMap HostMap::read(const std::vector<gpu::DeviceFacts>& gpus,
                      const std::vector<std::string>& devices) {
  const auto topology = verbs::Topology::discover();
  const auto member = [&](const std::string& name, const verbs::Topology::Place& place) {
    return Member{name, place, place.node ? topology.socket_of(*place.node) : std::nullopt};
  };
  HostMap map;
  for (const auto& [name, place] : topology.nics()) {
    Nic& nic = map.nics.emplace_back(Nic{member(name, place), fastest_active_port(name)});
    nic.chosen = devices.empty() || std::ranges::any_of(devices, [&](const std::string& entry) {
                   return verbs::parse_port_request(entry).device == nic.name;
                 });
  }
  for (const gpu::DeviceFacts& facts : gpus) {
    verbs::Topology::Place place;
    if (topology.gpus().contains(facts.bus_id)) place = topology.gpus().at(facts.bus_id);
    Gpu& gpu = map.gpus.emplace_back(Gpu{member(to_string(facts.device), place)});
    gpu.exports_dmabuf = facts.exports_dmabuf;
    for (std::size_t index = 0; index < map.nics.size(); ++index) {
      const Nic& nic = map.nics[index];
      const Distance distance = topology.to_gpu(nic.name, facts.bus_id);
      if (distance == Distance::SameSwitch) gpu.on_its_switch.push_back(index);
      if (!nic.gigabits || !nic.chosen || distance > gpu.distance) continue;
      if (distance < gpu.distance) gpu.nearest.clear();
      gpu.distance = distance;
      gpu.nearest.push_back(index);
    }
  }
  return map;
}

std::vector<std::string> HostMap::names_of(const std::vector<std::size_t>& indexes) const {
  std::vector<std::string> names;
  names.reserve(indexes.size());
  for (const std::size_t index : indexes) names.push_back(nics[index].name);
  return names;
}

std::string HostMap::draw() const {
  std::map<std::vector<std::string>, std::vector<std::vector<std::string>>> groups;
  const auto add = [&](const Member& member, const std::string& note) {
    groups[headings_of(member)].push_back({printable(member.name), address_of(member).value_or(""),
                                           link_of(member).value_or(""), printable(note)});
  };
  for (const Gpu& gpu : gpus) {
    add(gpu, gpu.nearest.empty()
                 ? "no NIC to use"
                 : fmt::format("nearest: {} ({})", join(names_of(gpu.nearest), ", "),
                               describe(gpu.distance)));
  }
  for (const Nic& nic : nics) {
    const std::string state = nic.gigabits ? fmt::format("{:g} Gb/s", *nic.gigabits) : "down";
    add(nic, nic.chosen ? state : state + ", not in --devices");
  }

  std::string text;
  const auto add_line = [&](std::size_t depth, std::string_view line) {
    text += fmt::format("{:<{}}{}\n", text.empty() ? "map" : "", 9 + (2 * depth), line);
  };
  std::vector<std::string> above;
  for (const auto& [headings, rows] : groups) {
    std::size_t depth = std::ranges::mismatch(headings, above).in1 - headings.begin();
    for (; depth < headings.size(); ++depth) add_line(depth, printable(headings[depth]));
    above = headings;
    const std::string table = format_table(rows, 4);
    for (const std::string_view line : split(trim(table), "\n")) {
      if (!line.empty()) add_line(depth, line);
    }
  }
  return text;
}

void HostMap::print_records() const {
  for (const Gpu& gpu : gpus) {
    record_of("gpu_place", gpu)
        .add("nearest", names_of(gpu.nearest))
        .add("distance", describe(gpu.distance))
        .print();
  }
  for (const Nic& nic : nics) record_of("nic_place", nic).add("gbit_per_s", nic.gigabits).print();
}

}  // namespace shardwire::tools
