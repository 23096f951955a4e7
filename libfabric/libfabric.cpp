#include "libfabric/libfabric.hpp"

#include <utility>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/text.hpp"
#include "libfabric/accept.hpp"
#include "libfabric/channel.hpp"
#include "libfabric/memory.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::libfabric {
namespace {

class FabricTransport final : public transport::Transport {
 public:
  explicit FabricTransport(ProviderChoice choice) : nics_(std::move(choice)) {}

  [[nodiscard]] Nics& nics() { return nics_; }

  [[nodiscard]] std::string_view name() const override { return "libfabric"; }
  [[nodiscard]] bool pins_memory() const override { return nics_.provider() != Provider::Tcp; }
  void serve_on(const std::string& host) override { nics_.serve_on(host); }

  std::unique_ptr<transport::Registration> register_memory(const transport::Memory& memory,
                                                           transport::Access access) override {
    const bool registers = pins_memory() || is_published(access);
    return std::make_unique<LocalMemory>(memory, access,
                                         registers ? nics_.serving({}) : std::vector<Nic*>());
  }

  std::unique_ptr<transport::Registration> register_gpu_memory(const transport::Memory& memory,
                                                               transport::Access access) override {
    if (nics_.provider() != Provider::Efa) return nullptr;
    return register_on_gpu(memory, access, nics_.serving(memory.device));
  }

  std::shared_ptr<transport::Channel> connect(const transport::Remote& remote,
                                              const transport::Handshake& handshake,
                                              const Deadline& deadline) override {
    return open_channel(nics_, remote, handshake, deadline);
  }

  transport::Accepted accept(ByteSpan offer) override {
    if (offer.empty()) return {};
    return acceptor_.accept(net::decode<wire::OfferT>(offer));
  }

 private:
  Nics nics_;
  Acceptor acceptor_{nics_};
};

}  // namespace

std::unique_ptr<transport::Transport> make_transport(const std::vector<std::string>& devices,
                                                     bool named) {
  auto made = std::make_unique<FabricTransport>(choose_provider(devices, !named));
  if (made->nics().provider() == Provider::Tcp) return made;
  const Domain& domain = made->nics().serving({}).front()->domain();
  if (domain.emulates_reads()) {
    const std::string message =
        fmt::format("libfabric emulates reads on {}, so they need the owner's CPU", domain.name());
    if (!named) fail(ErrorCode::Unsupported, "{}", message);
    static OnceLog once;
    once.log(domain.name(), LogLevel::Warning, message);
  }
  return made;
}

std::vector<std::string> describe_library(const std::vector<std::string>& devices) {
  Nics nics(choose_provider(devices, false));
  nics.serve_on("127.0.0.1");
  const Domain& domain = nics.serving({}).front()->domain();
  const std::vector<std::string> names = nics.names();
  return {fmt::format("libfabric {}.{} from {}", FI_MAJOR(library().version),
                      FI_MINOR(library().version), library().path),
          fmt::format(
              "{}{}, with {}", domain.protocol(), names.empty() ? "" : " on " + join(names, ", "),
              domain.emulates_reads() ? "reads that the owner's CPU emulates" : "one-sided reads"),
          domain.why_no_gpu().empty() ? "GPU memory is registered with its nearest NICs"
                                      : "GPU memory is staged: " + domain.why_no_gpu()};
}

}  // namespace shardwire::libfabric
