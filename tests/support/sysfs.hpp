#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "core/immovable.hpp"

namespace shardwire::test {

/// A made-up sysfs. While it lives, this process and those that it starts read it in place of /sys.
/// A device's `path` is what lies below /sys/devices, as in "pci0000:10/0000:10:01.0/0000:11:00.0".
class Sysfs : Immovable {
 public:
  Sysfs();
  ~Sysfs();

  [[nodiscard]] const std::filesystem::path& root() const { return root_; }
  /// Replaces a file below the root, and makes its folders.
  void write(const std::filesystem::path& file, std::string_view content) const;

  void add_node(int node, int socket) const;
  void add_gpu(const std::filesystem::path& path, int node) const;
  void add_nic(const std::string& name, const std::filesystem::path& path, int node) const;

 private:
  void add_functions(const std::filesystem::path& path, std::string_view kind, int node) const;
  void link(const std::filesystem::path& name, const std::filesystem::path& target) const;

  std::filesystem::path root_;
};

/// Two sockets, each one NUMA node with two host bridges. GPU i and NIC i share a PCIe switch, and
/// with `gpus_per_switch` 2, so do pairs 0 and 1, and so on. Pairs 0 to 3 are on socket 0.
class EightGpuHost : public Sysfs {
 public:
  static constexpr int kGpus = 8;

  explicit EightGpuHost(int gpus_per_switch = 1);

  /// The PCI address that the CUDA double gives this GPU.
  static std::string bus_id(int gpu);
  /// "mlx5_0" to "mlx5_7".
  static std::string nic_name(int nic);
  static int socket_of(int index) { return index / 4; }
  [[nodiscard]] int switch_of(int index) const { return index / gpus_per_switch_; }

  /// Root port, the switch's upstream port, its downstream port, and the device.
  [[nodiscard]] std::filesystem::path gpu_path(int gpu) const;
  [[nodiscard]] std::filesystem::path nic_path(int nic) const;

 private:
  [[nodiscard]] std::filesystem::path downstream_port(int index, int slot) const;

  int gpus_per_switch_;
};

}  // namespace shardwire::test
