#include "libfabric/nics.hpp"

#include <algorithm>
#include <numeric>
#include <optional>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/random.hpp"
#include "gpu/devices.hpp"
#include "net/interfaces.hpp"

namespace shardwire::libfabric {

std::vector<std::pair<std::size_t, std::size_t>> pair_nics(std::size_t readers,
                                                           std::size_t owners) {
  std::vector<std::pair<std::size_t, std::size_t>> pairs(std::lcm(readers, owners));
  for (std::size_t i = 0; i < pairs.size(); ++i) pairs[i] = {i % readers, i % owners};
  return pairs;
}

Nics::Nics(ProviderChoice choice)
    : choice_(std::move(choice)),
      topology_(choice_.nics.empty() ? verbs::Topology() : verbs::Topology::discover()) {}

std::vector<std::string> Nics::names() const {
  std::vector<std::string> all;
  all.reserve(choice_.nics.size());
  for (const Info& info : choice_.nics) all.push_back(nic_name(*info));
  return all;
}

void Nics::serve_on(const std::string& host) {
  const std::lock_guard lock(mutex_);
  serving_host_ = host;
}

std::vector<Nic*> Nics::serving(Device device) {
  const std::lock_guard lock(mutex_);
  if (provider() != Provider::Tcp) return nearest(device);
  if (serving_host_.empty()) {
    fail(ErrorCode::Unsupported, "libfabric cannot serve memory before it knows its interface");
  }
  return {&at_host(serving_host_)};
}

std::vector<Nic*> Nics::reading(Device device, const std::string& owner) {
  if (provider() != Provider::Tcp) return serving(device);
  const std::string host = net::host_towards(owner);
  const std::lock_guard lock(mutex_);
  return {&at_host(host)};
}

Nic& Nics::numbered(std::uint32_t number) {
  const std::lock_guard lock(mutex_);
  const auto found = open_.find(number);
  if (found == open_.end()) invalid("there is no NIC with the number {}", number);
  return *found->second;
}

std::vector<Nic*> Nics::nearest(Device device) {
  if (const auto known = by_device_.find(device); known != by_device_.end()) return known->second;
  // Host memory is taken to lie where this thread's stack does.
  const std::byte on_stack{};
  std::vector<std::pair<verbs::Distance, std::uint32_t>> candidates;
  for (const std::string& name : names()) {
    candidates.emplace_back(device.is_gpu() ? topology_.to_gpu(name, gpu::facts_of(device).bus_id)
                                            : topology_.to_host_memory(name, &on_stack),
                            candidates.size());
  }
  // The processes of a host spread over NICs that are equally near.
  std::ranges::sort(candidates, {}, [seed = random_id()](const auto& candidate) {
    return std::pair(candidate.first, mix_bits(seed + candidate.second));
  });

  std::vector<Nic*> chosen;
  verbs::Distance best{};
  std::exception_ptr failure;
  for (const auto& [distance, number] : candidates) {
    if (chosen.size() == kMostNics || (!chosen.empty() && distance > best)) break;
    try {
      if (!open_.contains(number)) {
        open_.emplace(number, std::make_unique<Nic>(number, provider(),
                                                    copy_info(choice_.nics[number].get())));
      }
      chosen.push_back(open_.at(number).get());
      best = distance;
    } catch (const Error& error) {
      if (candidates.size() > 1) log(LogLevel::Warning, error.what());
      failure = std::current_exception();
    }
  }
  if (chosen.empty()) std::rethrow_exception(failure);
  std::ranges::sort(chosen, {}, &Nic::number);
  return by_device_[device] = chosen;
}

Nic& Nics::at_host(const std::string& host) {
  if (const auto known = by_host_.find(host); known != by_host_.end()) return *known->second;
  const auto number = static_cast<std::uint32_t>(open_.size());
  auto nic = std::make_unique<Nic>(number, provider(), tcp_at(host));
  return *(by_host_[host] = open_.emplace(number, std::move(nic)).first->second.get());
}

}  // namespace shardwire::libfabric
