#include "ucx/ucx.hpp"

#include <sys/mman.h>

#include <bit>
#include <cstdlib>
#include <utility>

#include "net/interfaces.hpp"
#include "ucx/channel.hpp"
#include "ucx/packed.hpp"
#include "ucx/settings.hpp"
#include "ucx/stream_server.hpp"

namespace shardwire::ucx {
namespace {

using transport::Access;

std::vector<std::string> chosen_ports(const std::vector<std::string>& devices) {
  const char* net_devices = std::getenv("UCX_NET_DEVICES");
  return choose_ports(rdma_ports(), devices, net_devices != nullptr ? net_devices : "");
}

class UcxTransport final : public transport::Transport {
 public:
  explicit UcxTransport(std::vector<std::string> ports) : ports_(std::move(ports)) {}

  [[nodiscard]] std::string_view name() const override { return "ucx"; }
  /// Allocations are System V segments, of which the whole host has 4,096.
  [[nodiscard]] std::uint64_t most_allocations() const override { return 256; }
  [[nodiscard]] bool pins_memory() const override { return !ports_.empty(); }

  void serve_on(const std::string& host) override {
    const auto context = context_on(net::interface_with(host));
    const std::lock_guard lock(mutex_);
    serving_context_ = context;
  }

  std::shared_ptr<std::byte> allocate(std::int64_t size) override {
    const auto mapped =
        std::make_shared<Mapped>(context_for(Access::Published), transport::Memory{.size = size});
    ::madvise(mapped->data(), size, MADV_HUGEPAGE);
    const std::lock_guard lock(mutex_);
    std::erase_if(allocated_, [](const auto& entry) { return entry.second.expired(); });
    allocated_[{mapped->data(), size}] = mapped;
    return {mapped, mapped->data()};
  }

  std::unique_ptr<transport::Registration> register_memory(const transport::Memory& memory,
                                                           Access access) override {
    const auto context = context_for(access);
    auto mapped = access == Access::Published ? allocation(memory) : nullptr;
    if (!mapped) mapped = std::make_shared<Mapped>(context, memory);
    Bytes description;
    if (is_published(access)) {
      wire::RegionT region;
      region.key = std::make_unique<wire::PackedT>(seal(mapped->packed_key()));
      region.address = std::bit_cast<std::uintptr_t>(memory.data);
      region.writable = access == Access::Writable;
      region.on_gpu = memory.device.is_gpu();
      description = net::encode(region);
    }
    return std::make_unique<LocalMemory>(memory, context.get(), mapped, std::move(description));
  }

  std::unique_ptr<transport::Registration> register_gpu_memory(const transport::Memory& memory,
                                                               Access access) override {
    const std::string reason = context_for(access)->why_no_gpu();
    if (!reason.empty()) fail(ErrorCode::Unsupported, "{}", reason);
    return register_memory(memory, access);
  }

  std::shared_ptr<transport::Channel> connect(const transport::Remote& remote,
                                              const transport::Handshake& handshake,
                                              const Deadline& deadline) override {
    const auto context = context_on(net::interface_with(net::host_towards(remote.address)));
    try {
      return open_channel(context, handshake, remote.label, deadline);
    } catch (const Error& error) {
      if (!transport::is_transport_failure(error)) throw;
      // Ends the owner's worker. If the owner has died, that is what this throws.
      handshake({});
      fail(error.code(), "no UCX connection with {}: {}; both ends need a UCX transport in common",
           context->settings(), error.what());
    }
  }

  transport::Accepted accept(ByteSpan offer) override {
    if (offer.empty()) return {};
    const auto reader = net::decode<wire::PackedT>(offer);
    const auto server =
        std::make_shared<StreamServer>(context_for(Access::Published), unseal(&reader));
    return {net::encode(seal(server->address())), server};
  }

 private:
  std::shared_ptr<Context> context_on(const std::string& interface) {
    const std::lock_guard lock(mutex_);
    if (const auto known = contexts_.find(interface); known != contexts_.end()) {
      return known->second;
    }
    return contexts_.emplace(interface, std::make_shared<Context>(interface, ports_)).first->second;
  }

  /// A destination is registered when it is first read into, so by then there is a context.
  std::shared_ptr<Context> context_for(Access access) {
    const std::lock_guard lock(mutex_);
    if (serving_context_) return serving_context_;
    if (is_published(access) || contexts_.empty()) {
      fail(ErrorCode::Unsupported, "ucx cannot register memory before it knows its interface");
    }
    return contexts_.begin()->second;
  }

  std::shared_ptr<Mapped> allocation(const transport::Memory& memory) {
    const std::lock_guard lock(mutex_);
    const auto entry = allocated_.find({memory.data, memory.size});
    return entry != allocated_.end() ? entry->second.lock() : nullptr;
  }

  std::vector<std::string> ports_;
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Context>> contexts_;  ///< By network interface.
  std::shared_ptr<Context> serving_context_;                  ///< Serves what is published.
  std::map<std::pair<std::byte*, std::int64_t>, std::weak_ptr<Mapped>> allocated_;
};

}  // namespace

std::unique_ptr<transport::Transport> make_transport(const std::vector<std::string>& devices) {
  ucp();
  return std::make_unique<UcxTransport>(chosen_ports(devices));
}

std::vector<std::string> describe_library(const std::vector<std::string>& devices) {
  const Library& library = ucp();
  const Context context(net::interface_with("127.0.0.1"), chosen_ports(devices));
  const std::string reason = context.why_no_gpu();
  return {fmt::format("UCX {}.{}.{} from {}", library.major, library.minor, library.release,
                      library.path),
          "on loopback, " + context.settings(),
          reason.empty() ? "GPU memory is registered with UCX" : "GPU memory is staged: " + reason};
}

}  // namespace shardwire::ucx
