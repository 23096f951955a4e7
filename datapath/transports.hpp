#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "core/log.hpp"
#include "core/random.hpp"
#include "shardwire/options.hpp"
#include "transport/transport.hpp"

namespace shardwire::net {
struct Network;
class Reactor;
}  // namespace shardwire::net

namespace shardwire::transport {
class RegionTable;
}

namespace shardwire::datapath {

struct Transports;

/// What is known of a transport before there is one.
struct TransportKind {
  std::string_view name;
  bool automatic;                     ///< Whether it may be tried when none is named.
  const transport::LinkModel* model;  ///< Its usual one, for estimates.
  std::unique_ptr<transport::Transport> (*make)(const TransportOptions&, const net::Network&,
                                                const Transports&);
};
/// In order of preference.
std::span<const TransportKind> all_transports();
/// Refuses an unknown name.
const TransportKind& transport_named(std::string_view name);
std::vector<std::string> transport_names();
/// Those that are tried on this host when none is named.
std::vector<std::string> automatic_transports(const std::vector<std::string>& devices);
/// The automatic transport that drives these RDMA devices.
std::string_view transport_for_devices(const std::vector<std::string>& devices);

/// A data path's transports. Regions and links share them, since they may outlive the data path.
struct Transports {
  /// A transport that `options` names must work; of the automatic ones, those that do are kept.
  Transports(const TransportOptions& options, const net::Network& network);

  /// Throws Unsupported if the transport is not in use here.
  [[nodiscard]] transport::Transport& find(std::string_view name) const;
  /// Drops what may hold the last reference to a published region. That can wait for peers, so a
  /// reactor's thread hands it to another.
  void dispose(Hold holder) const;

  std::shared_ptr<transport::RegionTable> published;
  std::vector<std::unique_ptr<transport::Transport>> preferred_first;
  bool automatic;
  bool require_gpu_direct;
  std::weak_ptr<net::Reactor> reactor;
  OnceLog fallbacks;
  std::atomic<transport::RegionId> next_region = random_id() / 2;
  std::atomic<std::uint64_t> regions_registered = 0;
  std::atomic<std::uint64_t> control_messages = 0;
  /// Replies add to it, and may come after this has gone.
  std::shared_ptr<std::atomic<std::uint64_t>> control_bytes =
      std::make_shared<std::atomic<std::uint64_t>>();
};

}  // namespace shardwire::datapath
