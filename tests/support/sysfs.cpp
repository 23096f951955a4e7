#include "tests/support/sysfs.hpp"

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "core/fail.hpp"

namespace shardwire::test {

namespace fs = std::filesystem;

Sysfs::Sysfs() {
  std::string name = fs::temp_directory_path() / "shardwire-sysfs-XXXXXX";
  if (::mkdtemp(name.data()) == nullptr) fail_system("make a folder");
  root_ = name;
  ::setenv("SHARDWIRE_SYSFS", name.c_str(), 1);
}

Sysfs::~Sysfs() {
  ::unsetenv("SHARDWIRE_SYSFS");
  std::error_code ignored;
  fs::remove_all(root_, ignored);
}

void Sysfs::write(const fs::path& file, std::string_view content) const {
  fs::create_directories((root_ / file).parent_path());
  std::ofstream(root_ / file, std::ios::binary) << content;
}

void Sysfs::add_node(int node, int socket) const {
  const int cpu = 16 * node;
  write(fmt::format("devices/system/node/node{}/cpulist", node),
        fmt::format("{}-{}\n", cpu, cpu + 15));
  write(fmt::format("devices/system/cpu/cpu{}/topology/physical_package_id", cpu),
        fmt::format("{}\n", socket));
}

void Sysfs::add_gpu(const fs::path& path, int node) const {
  add_functions(path, "0x030200\n", node);
}

void Sysfs::add_nic(const std::string& name, const fs::path& path, int node) const {
  add_functions(path, "0x020700\n", node);
  const fs::path folder = "devices" / path / "infiniband" / name;
  fs::create_directories(root_ / folder);
  link("class/infiniband/" + name, folder);
}

void Sysfs::add_functions(const fs::path& path, std::string_view kind, int node) const {
  for (fs::path folder = "devices" / path; !folder.empty(); folder = folder.parent_path()) {
    if (std::ranges::count(folder.filename().string(), ':') != 2) continue;
    if (fs::exists(root_ / folder / "class")) break;
    write(folder / "class", kind);
    write(folder / "numa_node", fmt::format("{}\n", node));
    link("bus/pci/devices" / folder.filename(), folder);
    kind = "0x060400\n";  // Bridges lie above it.
  }
}

void Sysfs::link(const fs::path& name, const fs::path& target) const {
  fs::create_directories(root_ / name.parent_path());
  fs::create_directory_symlink(target.lexically_relative(name.parent_path()), root_ / name);
}

EightGpuHost::EightGpuHost(int gpus_per_switch) : gpus_per_switch_(gpus_per_switch) {
  for (const int socket : {0, 1}) add_node(socket, socket);
  for (int index = 0; index < kGpus; ++index) {
    add_gpu(gpu_path(index), socket_of(index));
    add_nic(nic_name(index), nic_path(index), socket_of(index));
  }
}

std::string EightGpuHost::bus_id(int gpu) {
  return fmt::format("0000:{:02x}:00.0", 0xda + gpu);
}

std::string EightGpuHost::nic_name(int nic) {
  return fmt::format("mlx5_{}", nic);
}

fs::path EightGpuHost::gpu_path(int gpu) const {
  return downstream_port(gpu, 2 * gpu) / bus_id(gpu);
}

fs::path EightGpuHost::nic_path(int nic) const {
  return downstream_port(nic, (2 * nic) + 1) / fmt::format("0000:{:02x}:00.0", 0xa0 + nic);
}

fs::path EightGpuHost::downstream_port(int index, int slot) const {
  const int number = switch_of(index);
  return fmt::format(
      "pci0000:{0:02x}/0000:{0:02x}:{1:02x}.0/0000:{2:02x}:00.0/0000:{3:02x}:{4:02x}.0",
      0x10 + (index / 2), 1 + number, 0x20 + number, 0x30 + number, slot);
}

}  // namespace shardwire::test
