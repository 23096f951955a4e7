#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "transport/transport.hpp"
#include "verbs/devices/address.hpp"
#include "verbs/rails.hpp"

namespace shardwire::verbs {

/// Imports one owner's memory, and reads it over the rails that reach that owner.
class StripedChannel final : public transport::Channel {
 public:
  /// `owner` and `owner_ports` are from the peer's answer.
  StripedChannel(std::string peer, std::uint64_t owner, std::vector<PortAddress> owner_ports,
                 std::shared_ptr<Rails> rails);
  ~StripedChannel() override { rails_->close(); }

  std::vector<std::shared_ptr<transport::RemoteMemory>> import(
      std::span<const transport::RegionDescription> regions, const Deadline& deadline) override;
  transport::JobId read(transport::Job job) override { return rails_->read(std::move(job)); }
  void poll() override { rails_->for_each_lane(&Lane::poll); }
  void stop_polling() override { rails_->for_each_lane(&Lane::stop_polling); }
  [[nodiscard]] bool takes_messages() const override { return rails_->takes_messages(); }
  void cancel(transport::JobId job) override { rails_->cancel(job); }
  [[nodiscard]] bool healthy() const override { return rails_->healthy(); }

 private:
  std::string peer_;
  std::uint64_t owner_;
  std::vector<PortAddress> owner_ports_;
  std::shared_ptr<Rails> rails_;  ///< Shared with the thread that opens lanes.
  transport::LinkModel model_ = rails_->model();
};

}  // namespace shardwire::verbs
