#include "verbs/verbs.hpp"

#include <utility>

#include "core/fail.hpp"
#include "core/random.hpp"
#include "core/text.hpp"
#include "verbs/accept.hpp"
#include "verbs/connect.hpp"
#include "verbs/hardware.hpp"
#include "verbs/memory.hpp"
#include "verbs/poller.hpp"
#include "verbs/probe.hpp"

namespace shardwire::verbs {
namespace {

class VerbsTransport final : public transport::Transport {
 public:
  explicit VerbsTransport(Hardware hardware)
      : hardware_(std::move(hardware)), probe_target_(hardware_, id_), poller_(hardware_) {}

  [[nodiscard]] std::string_view name() const override { return "verbs"; }

  std::unique_ptr<transport::Registration> register_memory(transport::RegionId /*id*/,
                                                           const transport::Memory& memory,
                                                           transport::Access access) override {
    return std::make_unique<PinnedMemory>(hardware_, id_, memory, access);
  }

  std::shared_ptr<transport::Channel> connect(const std::string& address,
                                              const transport::Handshake& handshake,
                                              const Deadline& deadline) override {
    return connect_to_owner(hardware_, poller_, address, handshake, deadline);
  }

  transport::Accepted accept(ByteSpan offer) override {
    return accept_reader(hardware_, probe_target_.keys(), decode_offer(offer));
  }

 private:
  std::uint64_t id_ = random_id();
  Hardware hardware_;
  ProbeTarget probe_target_;
  Poller poller_;
};

}  // namespace

std::unique_ptr<transport::Transport> make_transport(const std::vector<std::string>& devices) {
  Hardware hardware = open_hardware(devices);
  if (hardware.ports.empty() || hardware.lacks_requested) {
    fail(ErrorCode::Unsupported, "cannot use RDMA: {}", join(hardware.report, ". "));
  }
  try {
    return std::make_unique<VerbsTransport>(std::move(hardware));
  } catch (const Error& error) {
    fail(ErrorCode::Unsupported, "cannot use RDMA: {}", error.what());
  }
}

std::vector<std::string> describe_ports(const std::vector<std::string>& devices) {
  return open_hardware(devices).report;
}

}  // namespace shardwire::verbs
