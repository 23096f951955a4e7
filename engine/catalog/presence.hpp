// Records that say who takes part. Nobody waits for their writes.
#pragma once

#include <string>

#include "datapath/peer_address.hpp"
#include "registry/directory.hpp"

namespace shardwire::engine {

/// The record lasts as long as the directory's session.
void announce_volume(registry::Directory& directory, const datapath::PeerAddress& volume);

void announce_process(registry::Directory& directory, const std::string& key, VolumeId id,
                      const std::string& address);

}  // namespace shardwire::engine
