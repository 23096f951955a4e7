#pragma once

#include <memory>

#include "core/concurrency/call.hpp"
#include "datapath/peers/data_path.hpp"
#include "engine/volume/key_store.hpp"
#include "engine/volume/lease_table.hpp"
#include "registry/directory.hpp"
#include "shardwire/volume.hpp"

namespace shardwire::engine {

/// What a Volume and its shares have in common.
class VolumeCore : Immovable {
 public:
  VolumeCore(const std::string& registry, const VolumeOptions& options);
  ~VolumeCore();
  [[nodiscard]] MetricList read_out() const;
  void close();

  CallTracker calls{"volume"};
  Dependents shares;
  datapath::DataPath data_path;
  std::shared_ptr<registry::Directory> directory;
  net::HostPort listen_address;
  std::shared_ptr<LeaseTable> leases;
  KeyStore keys;
  CallMeter puts;
  CallMeter publishes;
  CallMeter retracts;
  CallMeter waits_for_pulls;
  Histogram reader_wait;
};

}  // namespace shardwire::engine
