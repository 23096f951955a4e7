#include "tools/doctor/advice.hpp"

#include <linux/pci_regs.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <cerrno>
#include <map>
#include <span>
#include <utility>

#include <fmt/core.h>

#include "core/limits.hpp"
#include "core/text.hpp"
#include "tools/doctor/pci_function.hpp"

namespace shardwire::tools {
namespace {

using verbs::Distance;

struct Cause {
  std::string_view name;
  std::string_view problem;
  std::string_view remedy;
  bool checked = true;
};

constexpr Cause kMemlock{
    "memlock",
    "This process may lock too little memory, so larger registrations of host memory fail",
    "Use `ulimit -l unlimited`, Docker's `--ulimit memlock=-1` or systemd's "
    "`LimitMEMLOCK=infinity`, or grant CAP_IPC_LOCK"};
constexpr Cause kNoGpuDirect{
    "no_gpu_direct",
    "The driver exports no dmabuf and nvidia-peermem is not loaded, so GPU memory is staged",
    "Install NVIDIA's open kernel modules on Linux 5.12 or later, or run `modprobe "
    "nvidia-peermem`"};
constexpr Cause kSmallBar{
    "bar1", "BAR1 is small, and NICs reach no more of a GPU's memory at once than fits in it",
    "Turn on Resizable BAR and Above 4G Decoding in the firmware, if the GPU supports them"};
constexpr Cause kAcs{
    "acs", "ACS on these switch ports sends traffic between a GPU and its NIC through the CPU",
    "On bare metal, turn ACS off in the firmware, or run `setpci -s PORT ECAP_ACS+0x6.w=0000` "
    "after each boot. That ends the isolation between those devices, and needs an IOMMU that does "
    "not translate. A virtual machine needs ACS, so there turn on ATS in the NIC"};
constexpr Cause kAcsHidden{
    "acs", "Only root can see whether ACS is on in the switches of these GPUs",
    "Run `shardwire doctor` as root, on the host or with CAP_SYS_ADMIN", false};
constexpr Cause kIommu{
    "iommu", "The IOMMU translates these NICs' DMA, which can slow GPUDirect or break it",
    "On x86, boot with `iommu=pt`. That ends the protection of memory from devices"};
constexpr Cause kIommuHidden{
    "iommu", "These NICs have an IOMMU, and this kernel does not say whether it translates",
    "Look for `iommu=pt` in /proc/cmdline", false};
constexpr Cause kNearNicDown{
    "near_nic_down", "The NIC on a GPU's switch has no active port, so a farther one must serve",
    "Check its cable, `ip link` for RoCE, and the subnet manager for InfiniBand"};
constexpr Cause kNearNicLeftOut{"near_nic_left_out",
                                "--devices leaves out the NIC on a GPU's switch",
                                "Name it too, or name no devices"};
constexpr Cause kFarNic{
    "far_nic", "No NIC shares a PCIe switch with these GPUs, so their traffic crosses the CPU",
    "Pass each GPU's own NIC into the container or virtual machine, or move a NIC to its switch"};
constexpr Cause kTopologyHidden{
    "far_nic", "Sysfs shows no PCIe switch above these GPUs, so the nearest NIC may be a guess",
    "If a virtual machine hides the switches, name each process's nearest NIC in `devices=`, or "
    "set SHARDWIRE_SYSFS",
    false};
constexpr Cause kSharedNic{"shared_nic",
                           "A switch has fewer NICs in use than GPUs, which share them",
                           "Use GPUs on different switches, or give each GPU a NIC"};
constexpr Cause kDegradedLink{
    "degraded_link", "A PCIe link has trained below what both of its ends can do",
    "Reseat the card and its riser, and check the slot's speed and bifurcation in the firmware"};
constexpr Cause kSlowSlot{"slow_slot", "A NIC's PCIe link is slower than its port",
                          "Move it to a slot with more lanes, or of a later generation"};
constexpr Cause kStrictOrdering{
    "relaxed_ordering", "PCIe relaxed ordering is off in these NICs, which slows their DMA",
    "Turn it on in the firmware, unless `dmesg` says that the kernel turned it off for this CPU"};

/// Gathers the places of each cause, in the order in which they are found.
class Symptoms {
 public:
  void add(const Cause& cause, std::string place) {
    auto found = std::ranges::find(advice_, cause.problem, &Advice::problem);
    if (found == advice_.end()) {
      found = advice_.insert(found, {.cause = std::string(cause.name),
                                     .checked = cause.checked,
                                     .problem = std::string(cause.problem),
                                     .remedy = std::string(cause.remedy)});
    }
    if (std::ranges::count(found->where, place) == 0) found->where.push_back(std::move(place));
  }

  std::vector<Advice> take() { return std::move(advice_); }

 private:
  std::vector<Advice> advice_;
};

// CAP_IPC_LOCK lifts the limit, though not in a user namespace. So this asks the kernel, with a
// mapping that has no pages.
void check_memlock(Symptoms& symptoms) {
  rlimit limit{};
  if (::getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return;
  const std::size_t size = limit.rlim_cur + kMiB;
  void* range = ::mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_LOCKED, -1, 0);
  if (range != MAP_FAILED) {
    ::munmap(range, size);
  } else if (errno == EAGAIN || errno == EPERM) {
    symptoms.add(kMemlock, format_bytes(limit.rlim_cur));
  }
}

void check_gpu_memory(const HostMap::Gpu& gpu, Symptoms& symptoms) {
  const auto has = [](const char* file) {
    return !verbs::read_attribute(verbs::sysfs_root() / file).empty();
  };
  const bool peermem =
      has("module/nvidia_peermem/version") || has("kernel/mm/memory_peers/nv_mem/version");
  if (!gpu.exports_dmabuf && !peermem) symptoms.add(kNoGpuDirect, gpu.name);
  if (gpu.place.route.empty()) return;
  const auto bar = PciFunction(gpu.place.route.back()).bar1_bytes();
  if (bar && std::cmp_less(*bar, 1024 * kMiB)) {
    symptoms.add(kSmallBar, fmt::format("{} has {}", gpu.name, format_bytes(*bar)));
  }
}

void check_distance(const HostMap& host, const HostMap::Gpu& gpu, Symptoms& symptoms) {
  if (gpu.distance == Distance::SameSwitch) return;
  for (const std::size_t index : gpu.on_its_switch) {
    const HostMap::Nic& nic = host.nics[index];
    symptoms.add(nic.gigabits ? kNearNicLeftOut : kNearNicDown,
                 fmt::format("{} for {}", nic.name, gpu.name));
  }
  if (!gpu.on_its_switch.empty() || gpu.nearest.empty()) return;
  const bool has_switch = gpu.place.route.size() > 2;
  symptoms.add(has_switch ? kFarNic : kTopologyHidden,
               fmt::format("{} ({})", gpu.name, describe(gpu.distance)));
}

void check_sharing(const HostMap& host, Symptoms& symptoms) {
  std::map<std::vector<std::size_t>, std::vector<std::string>> users;
  for (const HostMap::Gpu& gpu : host.gpus) {
    if (gpu.distance == Distance::SameSwitch) users[gpu.nearest].push_back(gpu.name);
  }
  for (const auto& [nics, gpus] : users) {
    if (gpus.size() <= nics.size()) continue;
    symptoms.add(kSharedNic,
                 fmt::format("{} for {}", join(host.names_of(nics), " and "), join(gpus, " and ")));
  }
}

/// For two devices below one root port. Only the ports below the switch that joins them count.
void check_acs(const HostMap::Gpu& gpu, const HostMap::Nic& nic, Symptoms& symptoms) {
  const auto [to_gpu, to_nic] = std::ranges::mismatch(gpu.place.route, nic.place.route);
  const bool ats = PciFunction(nic.place.route.back()).uses_ats();
  for (const auto branch :
       {std::span(to_gpu, gpu.place.route.end()), std::span(to_nic, nic.place.route.end())}) {
    for (std::size_t step = 0; step + 1 < branch.size(); ++step) {
      const PciFunction port(branch[step]);
      if (!port.shows_capabilities()) symptoms.add(kAcsHidden, gpu.name);
      const unsigned controls = port.acs_controls();
      const bool redirects = (controls & (PCI_ACS_RR | PCI_ACS_CR | PCI_ACS_EC)) != 0;
      const bool passes_translated = ats && (controls & PCI_ACS_DT) != 0;
      if (redirects && !passes_translated) symptoms.add(kAcs, port.address());
    }
  }
}

void check_iommu(const HostMap::Nic& nic, Symptoms& symptoms) {
  const PciFunction function(nic.place.route.back());
  const std::optional<bool> translated = function.is_translated();
  if (!translated) symptoms.add(kIommuHidden, nic.name);
  if (translated == true && !function.uses_ats()) symptoms.add(kIommu, nic.name);
}

/// Returns whether the device's own link is degraded. An idle GPU lowers its speed, but not its
/// width.
bool check_links(const HostMap::Member& member, bool is_gpu, Symptoms& symptoms) {
  const auto& route = member.place.route;
  bool degraded = false;
  // Links end at every other function. The steps between are inside a switch.
  for (std::size_t step = 1; step < route.size(); step += 2) {
    const PciFunction lower(route[step]);
    const auto link = lower.link();
    const auto own = lower.best_link();
    const auto slot = PciFunction(route[step - 1]).best_link();
    degraded = false;
    if (!link || !own || !slot) continue;
    const PcieLink best{std::min(own->gigatransfers, slot->gigatransfers),
                        std::min(own->lanes, slot->lanes)};
    const bool is_device = step + 1 == route.size();
    degraded = link->lanes < best.lanes ||
               (link->gigatransfers < best.gigatransfers && !(is_gpu && is_device));
    if (!degraded) continue;
    symptoms.add(kDegradedLink, fmt::format("{} has {} of {}",
                                            is_device ? member.name : "switch " + lower.address(),
                                            link->text(), best.text()));
  }
  return degraded;
}

void check_nic(const HostMap::Nic& nic, Symptoms& symptoms) {
  if (!nic.gigabits || !nic.chosen || nic.place.route.empty()) return;
  const PciFunction function(nic.place.route.back());
  const bool degraded = check_links(nic, false, symptoms);
  const auto link = function.link();
  if (!degraded && link && link->gigabits() < *nic.gigabits) {
    symptoms.add(kSlowSlot, fmt::format("{} gets {:.0f} of {:g} Gb/s from {}", nic.name,
                                        link->gigabits(), *nic.gigabits, link->text()));
  }
  if (function.forbids_relaxed_ordering()) symptoms.add(kStrictOrdering, nic.name);
}

}  // namespace

std::vector<Advice> advise(const HostMap& host) {
  if (host.nics.empty()) return {};
  Symptoms symptoms;
  check_memlock(symptoms);
  for (const HostMap::Gpu& gpu : host.gpus) {
    check_gpu_memory(gpu, symptoms);
    check_distance(host, gpu, symptoms);
    check_links(gpu, true, symptoms);
    for (const std::size_t index : gpu.nearest) {
      const HostMap::Nic& nic = host.nics[index];
      if (gpu.distance == Distance::SameSwitch) check_acs(gpu, nic, symptoms);
      if (!nic.place.route.empty()) check_iommu(nic, symptoms);
    }
  }
  check_sharing(host, symptoms);
  for (const HostMap::Nic& nic : host.nics) check_nic(nic, symptoms);
  return symptoms.take();
}

}  // namespace shardwire::tools
