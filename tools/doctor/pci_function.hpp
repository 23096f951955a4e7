#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace shardwire::tools {

struct PcieLink {
  double gigatransfers = 0;  ///< A second, on each lane.
  int lanes = 0;

  /// After the line code, and before packet headers.
  [[nodiscard]] double gigabits() const;
  /// "32 GT/s x16".
  [[nodiscard]] std::string text() const;
};

/// What sysfs shows of one PCI function: a device, or a port of a switch or of the CPU.
class PciFunction {
 public:
  explicit PciFunction(std::filesystem::path folder) : folder_(std::move(folder)) {}

  [[nodiscard]] std::string address() const { return folder_.filename(); }

  // None where the kernel does not know, as for a virtual function.
  [[nodiscard]] std::optional<PcieLink> link() const { return read_link("current"); }
  [[nodiscard]] std::optional<PcieLink> best_link() const { return read_link("max"); }
  [[nodiscard]] std::optional<std::uint64_t> bar1_bytes() const;

  /// Whether an IOMMU translates its DMA. None if it has one, and the kernel does not say.
  [[nodiscard]] std::optional<bool> is_translated() const;

  /// The kernel shows the capabilities only to root. Without them, the calls below find nothing.
  [[nodiscard]] bool shows_capabilities() const;
  /// The PCI_ACS_* bits that are on.
  [[nodiscard]] std::uint16_t acs_controls() const;
  [[nodiscard]] bool uses_ats() const;
  [[nodiscard]] bool forbids_relaxed_ordering() const;

 private:
  [[nodiscard]] std::optional<PcieLink> read_link(std::string_view which) const;
  [[nodiscard]] std::string config_space() const;

  std::filesystem::path folder_;
};

}  // namespace shardwire::tools
