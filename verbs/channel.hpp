#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "transport/transport.hpp"
#include "verbs/devices/address.hpp"
#include "verbs/queues/lane.hpp"

namespace shardwire::verbs {

/// Spreads jobs over the lanes of every rail that reaches the peer. A broken lane breaks them all,
/// and the next channel is made of the rails that still work.
class StripedChannel final : public transport::Channel {
 public:
  /// `owner` and `owner_ports` are from the peer's answer. There is at least one lane.
  StripedChannel(std::string peer, std::uint64_t owner, std::vector<PortAddress> owner_ports,
                 std::vector<std::shared_ptr<Lane>> lanes);

  std::vector<std::shared_ptr<transport::RemoteMemory>> import(
      std::span<const transport::RegionDescription> regions, const Deadline& deadline) override;
  transport::JobId read(transport::Job job) override;
  void cancel(transport::JobId job) override;
  [[nodiscard]] bool healthy() const override;

 private:
  [[nodiscard]] std::size_t best_lane(const transport::Job& job, std::uint64_t turn) const;

  std::string peer_;
  std::uint64_t owner_;
  std::vector<PortAddress> owner_ports_;
  std::vector<std::shared_ptr<Lane>> lanes_;
  transport::LinkModel model_ = transport::kVerbsLink;
  std::atomic<std::uint64_t> jobs_ = 0;
};

}  // namespace shardwire::verbs
