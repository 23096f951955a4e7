#pragma once

#include <memory>
#include <string>

#include "shardwire/export.h"
#include "shardwire/metrics.hpp"
#include "shardwire/options.hpp"

namespace shardwire {

namespace registry {
class Server;
}

/// Where a `Registry` listens, and the secret that its users need. By default only this host can
/// reach it.
struct RegistryOptions {
  std::string listen = "127.0.0.1:0";  ///< HOST:PORT. Port 0 picks a free one.
  std::string token{};                 ///< As in TransportOptions.
};

/// The embedded directory. It says who holds what, and holds no tensor data.
class SHARDWIRE_API Registry {
 public:
  /// Starts to serve in the background. It keeps nothing on disk.
  explicit Registry(const RegistryOptions& options = {});

  /// What volumes and clients dial. A wildcard listener gives an address of this machine.
  [[nodiscard]] std::string address() const;
  [[nodiscard]] Counters counters() const;
  [[nodiscard]] Metrics metrics(const Labels& labels = {}) const;
  /// Stops serving. Calls that need the registry then retry until their timeout.
  void close();

 private:
  std::shared_ptr<registry::Server> server_;
};

}  // namespace shardwire
