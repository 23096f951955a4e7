#include "ucx/settings.hpp"

#include <algorithm>
#include <filesystem>

#include "core/fail.hpp"
#include "core/parsing.hpp"
#include "core/text.hpp"

namespace shardwire::ucx {
namespace {

std::vector<std::string> split_at(char separator, std::string_view text) {
  std::vector<std::string> items;
  for (const std::string_view item : split(text, {&separator, 1})) {
    if (!item.empty()) items.emplace_back(item);
  }
  return items;
}

/// UCX's notation: "all", "a,b", or "^a,b" for all others.
struct AllowList {
  explicit AllowList(std::string_view text)
      : negated(text.starts_with('^')), names(split_at(',', text.substr(negated ? 1 : 0))) {
    if (names.empty() || names == std::vector<std::string>{"all"}) {
      negated = true;
      names.clear();
    }
  }

  bool negated;
  std::vector<std::string> names;
};

/// Whether NAME[:PORT[:...]] stands for `port`.
bool names_port(const std::string& entry, const std::string& port) {
  const std::vector<std::string> fields = split_at(':', entry);
  if (fields.empty()) return false;
  if (fields.size() > 1 && fields[1].find('=') == std::string::npos) {
    return port == fields[0] + ':' + fields[1];
  }
  return port.starts_with(fields[0] + ':');
}

}  // namespace

std::vector<std::string> rdma_ports() {
  using std::filesystem::directory_iterator;
  std::vector<std::string> ports;
  std::error_code absent;
  for (const auto& device : directory_iterator("/sys/class/infiniband", absent)) {
    for (const auto& port : directory_iterator(device.path() / "ports", absent)) {
      ports.push_back(device.path().filename().string() + ':' + port.path().filename().string());
    }
  }
  std::ranges::sort(ports);
  return ports;
}

std::vector<std::string> choose_ports(std::vector<std::string> ports,
                                      const std::vector<std::string>& devices,
                                      std::string_view net_devices) {
  for (const std::string& entry : devices) {
    if (std::ranges::none_of(ports, [&](const auto& port) { return names_port(entry, port); })) {
      fail(ErrorCode::Unsupported, "there is no RDMA device '{}'; this host has {}", entry,
           ports.empty() ? "none" : join(ports, ", "));
    }
  }
  AllowList allowed(net_devices);
  if (!devices.empty()) {
    allowed.negated = false;
    allowed.names = devices;
  }
  std::erase_if(ports, [&](const std::string& port) {
    const auto listed = [&](const std::string& entry) { return names_port(entry, port); };
    return std::ranges::any_of(allowed.names, listed) == allowed.negated;
  });
  return ports;
}

std::string revocable_transports(std::string_view tls) {
  const std::vector<std::string> irrevocable = {"cma", "knem", "xpmem", "cuda_ipc", "rocm_ipc"};
  AllowList list(tls);
  if (list.negated) {
    list.names.insert(list.names.end(), irrevocable.begin(), irrevocable.end());
    return '^' + join(list.names, ",");
  }
  std::vector<std::string> kept;
  for (const std::string& name : list.names) {
    if (name == "sm" || name == "shm" || name == "mm") {
      kept.emplace_back("posix,sysv");
    } else if (name == "cuda" || name == "rocm") {
      kept.push_back(name + "_copy");
    } else if (std::ranges::count(irrevocable, name) == 0) {
      kept.push_back(name);
    }
  }
  if (kept.empty()) {
    fail(ErrorCode::Unsupported,
         "UCX_TLS={} names only transports from which an owner cannot shut a reader out; add shm "
         "or tcp",
         tls);
  }
  return join(kept, ",");
}

}  // namespace shardwire::ucx
