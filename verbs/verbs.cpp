#include "verbs/verbs.hpp"

#include <utility>

#include "core/fail.hpp"
#include "core/random.hpp"
#include "core/text.hpp"
#include "gpu/devices.hpp"
#include "verbs/accept.hpp"
#include "verbs/connect.hpp"
#include "verbs/devices/hardware.hpp"
#include "verbs/gpu_direct.hpp"
#include "verbs/probe.hpp"
#include "verbs/queues/memory.hpp"
#include "verbs/queues/poller.hpp"

namespace shardwire::verbs {
namespace {

class VerbsTransport final : public transport::Transport {
 public:
  explicit VerbsTransport(Hardware hardware)
      : hardware_(std::move(hardware)), probe_target_(hardware_, id_), poller_(hardware_) {}

  [[nodiscard]] std::string_view name() const override { return "verbs"; }
  [[nodiscard]] bool pins_memory() const override { return true; }

  std::unique_ptr<transport::Registration> register_memory(const transport::Memory& memory,
                                                           transport::Access access) override {
    return std::make_unique<PinnedMemory>(hardware_, id_, memory, access);
  }

  std::unique_ptr<transport::Registration> register_gpu_memory(const transport::Memory& memory,
                                                               transport::Access access) override {
    return gpu_direct_.register_memory(memory, access).memory;
  }

  std::string describe_path(shardwire::Device gpu) {
    const auto block = gpu::allocate(gpu, kGpuPageBytes);
    const transport::Memory memory{.data = block.get(), .size = kGpuPageBytes, .device = gpu};
    return gpu_direct_.register_memory(memory, transport::Access::Both).path;
  }

  std::shared_ptr<transport::Channel> connect(const transport::Remote& remote,
                                              const transport::Handshake& handshake,
                                              const Deadline& deadline) override {
    return connector_.connect(remote, handshake, deadline);
  }

  transport::Accepted accept(ByteSpan offer) override {
    return acceptor_.accept(decode_offer(offer));
  }

  std::optional<Hold> receive_messages(const transport::MessageHandler& handler) override {
    return receivers_.open(handler);
  }

  void poll_messages() override { receivers_.poll(); }

 private:
  std::uint64_t id_ = random_id();
  Hardware hardware_;
  ProbeTarget probe_target_;
  ReceiverSet receivers_;  // A poller's thread may be the last to hold a receiver.
  Poller poller_;
  GpuDirect gpu_direct_{hardware_, poller_, id_};
  Acceptor acceptor_{hardware_, poller_, receivers_, gpu_direct_, probe_target_.keys()};
  Connector connector_{hardware_, poller_, gpu_direct_};
};

std::unique_ptr<VerbsTransport> open_transport(const std::vector<std::string>& devices) {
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

}  // namespace

std::unique_ptr<transport::Transport> make_transport(const std::vector<std::string>& devices) {
  return open_transport(devices);
}

std::string describe_gpu_path(const std::vector<std::string>& devices, shardwire::Device gpu) {
  return open_transport(devices)->describe_path(gpu);
}

std::vector<std::string> usable_ports() {
  const Hardware hardware = open_hardware({});
  std::vector<std::string> names;
  for (const PortAddress& port : hardware.addresses()) names.push_back(port.name);
  return names;
}

std::vector<std::string> describe_ports(const std::vector<std::string>& devices) {
  return open_hardware(devices).report;
}

}  // namespace shardwire::verbs
