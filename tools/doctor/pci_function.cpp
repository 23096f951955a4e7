#include "tools/doctor/pci_function.hpp"

#include <linux/pci_regs.h>

#include <fstream>
#include <sstream>

#include <fmt/core.h>

#include "core/parsing.hpp"
#include "verbs/devices/topology.hpp"

namespace shardwire::tools {
namespace {

using verbs::read_attribute;

/// A device that has gone may have a list of capabilities that never ends.
constexpr int kMostCapabilities = PCI_CFG_SPACE_EXP_SIZE / 4;

/// Little-endian, and zero past the end.
std::uint32_t config_field(std::string_view config, std::size_t offset, std::size_t bytes) {
  std::uint32_t value = 0;
  if (offset + bytes > config.size()) return value;
  while (bytes-- > 0) value = (value << 8U) | static_cast<std::uint8_t>(config[offset + bytes]);
  return value;
}

std::optional<std::uint16_t> capability_word(std::string_view config, unsigned id,
                                             std::size_t offset) {
  std::size_t at = config_field(config, PCI_CAPABILITY_LIST, 1);
  for (int step = 0; at != 0 && step < kMostCapabilities; ++step) {
    if (config_field(config, at, 1) == id) return config_field(config, at + offset, 2);
    at = config_field(config, at + PCI_CAP_LIST_NEXT, 1);
  }
  return std::nullopt;
}

std::uint16_t extended_capability_word(std::string_view config, unsigned id, std::size_t offset) {
  std::size_t at = PCI_CFG_SPACE_SIZE;
  for (int step = 0; at != 0 && step < kMostCapabilities; ++step) {
    const std::uint32_t header = config_field(config, at, 4);
    if (PCI_EXT_CAP_ID(header) == id) return config_field(config, at + offset, 2);
    at = PCI_EXT_CAP_NEXT(header);
  }
  return 0;
}

}  // namespace

double PcieLink::gigabits() const {
  return gigatransfers * lanes * (gigatransfers < 8 ? 8.0 / 10 : 128.0 / 130);
}

std::string PcieLink::text() const {
  return fmt::format("{:g} GT/s x{}", gigatransfers, lanes);
}

std::optional<PcieLink> PciFunction::read_link(std::string_view which) const {
  const std::string speed = read_attribute(folder_ / fmt::format("{}_link_speed", which));
  const auto gigatransfers = to_number<double>(split(speed, " ").front());
  const auto lanes = to_number<int>(read_attribute(folder_ / fmt::format("{}_link_width", which)));
  if (!gigatransfers || !lanes || *lanes <= 0 || *lanes > 32) return std::nullopt;
  return PcieLink{*gigatransfers, *lanes};
}

std::optional<std::uint64_t> PciFunction::bar1_bytes() const {
  std::ifstream resources(folder_ / "resource");
  std::string bar0;
  std::getline(resources, bar0);
  std::uint64_t first = 0;
  std::uint64_t last = 0;
  if (!(resources >> std::hex >> first >> last) || last <= first) return std::nullopt;
  return last - first + 1;
}

std::optional<bool> PciFunction::is_translated() const {
  if (std::error_code error; !std::filesystem::exists(folder_ / "iommu_group", error)) return false;
  const std::string domain = read_attribute(folder_ / "iommu_group/type");
  if (domain.empty()) return std::nullopt;
  return domain.starts_with("DMA");
}

bool PciFunction::shows_capabilities() const {
  return config_space().size() >= PCI_CFG_SPACE_SIZE;
}

std::uint16_t PciFunction::acs_controls() const {
  return extended_capability_word(config_space(), PCI_EXT_CAP_ID_ACS, PCI_ACS_CTRL);
}

bool PciFunction::uses_ats() const {
  const unsigned controls =
      extended_capability_word(config_space(), PCI_EXT_CAP_ID_ATS, PCI_ATS_CTRL);
  return (controls & PCI_ATS_CTRL_ENABLE) != 0;
}

bool PciFunction::forbids_relaxed_ordering() const {
  // The bit means nothing in a virtual function, and only a physical one has this file.
  if (read_attribute(folder_ / "sriov_totalvfs").empty()) return false;
  const auto controls = capability_word(config_space(), PCI_CAP_ID_EXP, PCI_EXP_DEVCTL);
  return controls && (*controls & PCI_EXP_DEVCTL_RELAX_EN) == 0;
}

std::string PciFunction::config_space() const {
  std::ostringstream bytes;
  bytes << std::ifstream(folder_ / "config", std::ios::binary).rdbuf();
  return bytes.str();
}

}  // namespace shardwire::tools
