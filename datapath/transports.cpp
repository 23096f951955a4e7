#include "datapath/transports.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "transport/local.hpp"
#include "transport/tcp.hpp"
#include "ucx/ucx.hpp"
#include "verbs/verbs.hpp"

namespace shardwire::datapath {

Transports::Transports(const TransportOptions& options, const net::Network& network)
    : published(std::make_shared<transport::RegionTable>()),
      automatic(options.transports.empty()),
      require_gpu_direct(options.require_gpu_direct),
      reactor(network.reactor) {
  const auto make = [&](const std::string& name) {
    if (name == "local") return transport::make_local_transport(network, published);
    if (name == "verbs") return verbs::make_transport(options.devices);
    if (name == "tcp") return transport::make_tcp_transport(network);
    if (name == "ucx") return ucx::make_transport(options.devices);
    invalid("it is unknown; use {}", join({kAllTransports.begin(), kAllTransports.end()}, ", "));
  };
  std::vector<std::string> names = options.transports;
  if (automatic) names.assign(kTransportNames.begin(), kTransportNames.end());
  for (const std::string& name : names) {
    if (std::ranges::count(names, name) > 1) invalid("the transport '{}' is named twice", name);
    try {
      preferred_first.push_back(make(name));
    } catch (const Error& error) {
      // Naming a device asks for verbs as plainly as naming verbs does.
      if (!automatic || (name == "verbs" && !options.devices.empty())) {
        throw in_context(fmt::format("cannot use the transport '{}'", name), error);
      }
      static OnceLog once;
      once.log(name, LogLevel::Info, fmt::format("not using {}: {}", name, error.what()));
    }
  }
}

void Transports::dispose(Hold holder) const {
  if (!published->lends() || !net::Reactor::is_this_thread()) return;
  if (const auto threads = reactor.lock()) threads->post_blocking([holder = std::move(holder)] {});
}

transport::Transport& Transports::find(std::string_view name) const {
  std::vector<std::string> names;
  for (const auto& transport : preferred_first) {
    if (transport->name() == name) return *transport;
    names.emplace_back(transport->name());
  }
  fail(ErrorCode::Unsupported, "it does not serve {}, only {}", name, join(names, ", "));
}

}  // namespace shardwire::datapath
