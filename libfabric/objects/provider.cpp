#include "libfabric/objects/provider.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <set>
#include <utility>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "verbs/devices/port_request.hpp"

namespace shardwire::libfabric {
namespace {

/// Null if the provider has nothing that fits.
Info query(const char* provider, std::uint64_t more_caps, const char* host = nullptr) {
  const Info hints = copy_info(nullptr);
  // Without FI_LOCAL_COMM, efa leaves out its shared memory, which installs signal handlers.
  hints->caps = FI_RMA | FI_READ | FI_REMOTE_READ | FI_REMOTE_COMM | more_caps;
  hints->mode = FI_CONTEXT | FI_CONTEXT2 | FI_RX_CQ_DATA;
  hints->ep_attr->type = FI_EP_RDM;
  hints->domain_attr->threading = FI_THREAD_SAFE;
  // So that the provider starts no threads.
  hints->domain_attr->control_progress = FI_PROGRESS_MANUAL;
  hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
  // With no such offer, tcp leaves the keys to us.
  if (host == nullptr) {
    hints->domain_attr->mr_mode =
        FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_HMEM;
  }
  hints->fabric_attr->prov_name = ::strdup(provider);
  fi_info* found = nullptr;
  const int status = library().getinfo(library().api_version, host, nullptr,
                                       host != nullptr ? FI_SOURCE : 0, hints.get(), &found);
  if (status == -FI_ENODATA) return nullptr;
  check(status, fmt::format("query its provider {}", provider));
  return Info(found);
}

/// The best come first: efa lists its fabric efa-direct, where the device has all that it needs.
std::map<std::string, Info> first_of_each_nic(const Info& list) {
  std::map<std::string, Info> nics;
  for (const fi_info* entry = list.get(); entry != nullptr; entry = entry->next) {
    // A verbs device with no IP address cannot be connected to.
    if (entry->src_addr == nullptr && entry->addr_format != FI_ADDR_EFA) continue;
    if (!nics.contains(nic_name(*entry))) nics.emplace(nic_name(*entry), copy_info(entry));
  }
  return nics;
}

Info list_nics(Provider provider) {
  const auto settings = settings_for(provider);
  if (provider == Provider::Verbs) return query("verbs;ofi_rxm", 0);
  Info with_gpus = query("efa", FI_HMEM);
  return with_gpus ? std::move(with_gpus) : query("efa", 0);
}

}  // namespace

std::optional<LoadEnvironment> settings_for(Provider provider) {
  if (provider != Provider::Verbs) return std::nullopt;
  // Otherwise closing a connection can crash verbs;ofi_rxm, which reads this anew each time.
  static constexpr std::array kSharedReceives = {"FI_OFI_RXM_USE_SRX=1"};
  static_cast<void>(library());  // Loading has settings too, and only one set can be held.
  return std::optional<LoadEnvironment>(std::in_place, kSharedReceives);
}

ProviderChoice choose_provider(const std::vector<std::string>& devices, bool only_efa) {
  std::set<std::string> wanted;
  for (const std::string& entry : devices) wanted.insert(verbs::parse_port_request(entry).device);
  std::vector<std::string> seen;
  for (const Provider provider : {Provider::Efa, Provider::Verbs}) {
    if (only_efa && provider != Provider::Efa) break;
    ProviderChoice choice{provider};
    for (auto& [name, info] : first_of_each_nic(list_nics(provider))) {
      seen.push_back(name);
      if (wanted.empty() || wanted.contains(name)) choice.nics.push_back(std::move(info));
    }
    if (choice.nics.size() >= std::max<std::size_t>(wanted.size(), 1)) return choice;
  }
  if (!wanted.empty()) {
    fail(ErrorCode::Unsupported, "no provider of libfabric has the RDMA devices {}; it finds {}",
         join(devices, ", "), seen.empty() ? "none" : join(seen, ", "));
  }
  if (only_efa || !query("tcp", 0, "127.0.0.1")) {
    fail(ErrorCode::Unsupported,
         "{} offers {}; check FI_PROVIDER, and that this process can open /dev/infiniband",
         library().path, only_efa ? "no EFA device" : "none of the providers efa, verbs and tcp");
  }
  return {Provider::Tcp};
}

Info tcp_at(const std::string& host) {
  const Info found = query("tcp", 0, host.c_str());
  if (!found) fail(ErrorCode::Unsupported, "libfabric's tcp provider cannot use {}", host);
  return copy_info(found.get());
}

std::string nic_name(const fi_info& info) {
  const fi_device_attr* device = info.nic != nullptr ? info.nic->device_attr : nullptr;
  return device != nullptr && device->name != nullptr ? device->name : info.domain_attr->name;
}

}  // namespace shardwire::libfabric
