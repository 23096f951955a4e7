#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "core/fail.hpp"
#include "datapath/peers/data_path.hpp"
#include "engine/catalog/catalog.hpp"
#include "engine/read/place_cache.hpp"
#include "shardwire/client.hpp"

namespace shardwire::engine {

/// What the reads of one client share. Any thread may use it.
struct ReadContext : Immovable {
  ReadContext(const std::string& registry, const ClientOptions& options)
      : method(options.method),
        failover_after(checked_duration(options.failover_after, "failover_after")),
        staging_bytes(options.transport.staging_bytes),
        data_path(options.transport),
        directory(registry::open_directory(registry, data_path.network())),
        catalog(*directory) {
    if (failover_after == Seconds{0}) invalid("failover_after must be more than 0 seconds");
  }

  Method method;
  Seconds failover_after;
  std::int64_t staging_bytes;
  datapath::DataPath data_path;
  std::shared_ptr<registry::Directory> directory;
  Catalog catalog;
  PlaceCache places;
  std::atomic<std::uint64_t> plans_built = 0;
  std::atomic<std::uint64_t> failovers = 0;
  Histogram lease_wait;
};

}  // namespace shardwire::engine
