#include "datapath/transports.hpp"

#include <algorithm>
#include <array>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "libfabric/libfabric.hpp"
#include "transport/local.hpp"
#include "transport/tcp.hpp"
#include "ucx/ucx.hpp"
#include "verbs/verbs.hpp"

namespace shardwire::datapath {

std::span<const TransportKind> all_transports() {
  static constexpr auto kKinds = std::to_array<TransportKind>({
      {"local", true, &transport::kMappedLink,
       [](auto&, auto& network, auto& all) {
         return make_local_transport(network, all.published);
       }},
      {"verbs", true, &transport::kVerbsLink,
       [](auto& options, auto&, auto&) { return verbs::make_transport(options.devices); }},
      {"libfabric", true, &transport::kLibfabricLink,
       [](auto& options, auto&, auto& all) {
         return libfabric::make_transport(options.devices, !all.automatic);
       }},
      {"tcp", true, &transport::kTcpLink,
       [](auto&, auto& network, auto&) { return transport::make_tcp_transport(network); }},
      // Its emulated reads check no bounds.
      {"ucx", false, &transport::kUcxLink,
       [](auto& options, auto&, auto&) { return ucx::make_transport(options.devices); }},
  });
  return kKinds;
}

const TransportKind& transport_named(std::string_view name) {
  const auto kind = std::ranges::find(all_transports(), name, &TransportKind::name);
  if (kind != all_transports().end()) return *kind;
  invalid("unknown transport '{}'; use one of {}", name, join(transport_names(), ", "));
}

std::vector<std::string> transport_names() {
  std::vector<std::string> names;
  for (const TransportKind& kind : all_transports()) names.emplace_back(kind.name);
  return names;
}

std::vector<std::string> automatic_transports(const std::vector<std::string>& devices) {
  std::vector<std::string> names;
  for (const TransportKind& kind : all_transports()) {
    if (kind.automatic) names.emplace_back(kind.name);
  }
  // Other fabrics have a transport that does more, and need not pay for loading the library.
  if (!libfabric::has_efa(devices)) std::erase(names, "libfabric");
  return names;
}

std::string_view transport_for_devices(const std::vector<std::string>& devices) {
  return libfabric::has_efa(devices) ? "libfabric" : "verbs";
}

Transports::Transports(const TransportOptions& options, const net::Network& network)
    : published(std::make_shared<transport::RegionTable>()),
      automatic(options.transports.empty()),
      require_gpu_direct(options.require_gpu_direct),
      reactor(network.reactor) {
  const std::vector<std::string> names =
      automatic ? automatic_transports(options.devices) : options.transports;
  for (const std::string& name : names) {
    if (std::ranges::count(names, name) > 1) invalid("the transport '{}' is named twice", name);
    try {
      preferred_first.push_back(transport_named(name).make(options, network, *this));
    } catch (const Error& error) {
      // Naming a device asks for its transport as plainly as naming that does.
      if (!automatic ||
          (!options.devices.empty() && name == transport_for_devices(options.devices))) {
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
