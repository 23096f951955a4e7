#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "libfabric/nic.hpp"
#include "verbs/devices/topology.hpp"

namespace shardwire::libfabric {

/// The most that serve one region, since each locks it anew. No GPU on AWS has more next to it.
inline constexpr std::size_t kMostNics = 4;

/// The rails between that many NICs of a reader and of an owner, as their places in the two lists.
/// Taken in turn, they load all NICs evenly.
std::vector<std::pair<std::size_t, std::size_t>> pair_nics(std::size_t readers, std::size_t owners);

/// A process's NICs, each opened on first use. Any thread may call it.
class Nics : Immovable {
 public:
  explicit Nics(ProviderChoice choice);

  [[nodiscard]] Provider provider() const { return choice_.provider; }
  /// Of all NICs, opened or not.
  [[nodiscard]] std::vector<std::string> names() const;
  void serve_on(const std::string& host);

  /// Those that serve the memory of `device`: the nearest that open, and at least one.
  std::vector<Nic*> serving(Device device);
  /// Those that read into it from the owner at HOST:PORT.
  std::vector<Nic*> reading(Device device, const std::string& owner);
  /// Refuses a number that no open NIC has.
  Nic& numbered(std::uint32_t number);

 private:
  std::vector<Nic*> nearest(Device device);
  Nic& at_host(const std::string& host);

  ProviderChoice choice_;
  verbs::Topology topology_;
  std::mutex mutex_;
  std::string serving_host_;
  std::map<std::uint32_t, std::unique_ptr<Nic>> open_;
  std::map<Device, std::vector<Nic*>> by_device_;
  std::map<std::string, Nic*> by_host_;  ///< For tcp.
};

}  // namespace shardwire::libfabric
