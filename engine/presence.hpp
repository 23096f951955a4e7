// Records that say who takes part. Only a survey reads them, so nobody waits for their writes.
#pragma once

#include <memory>
#include <string>

#include "endpoint/peer_address.hpp"
#include "registry/directory.hpp"

namespace shardwire::engine {

/// The record lasts as long as the directory's session.
void announce_volume(registry::Directory& directory, const endpoint::PeerAddress& volume);

/// A subscription's record, for as long as this lives.
class ReaderPresence : Immovable {
 public:
  ReaderPresence(std::shared_ptr<registry::Directory> directory, const std::string& name,
                 std::uint64_t reader, std::uint64_t client, const std::string& reshares_at);
  ~ReaderPresence();

 private:
  std::shared_ptr<registry::Directory> directory_;
  std::string key_;
};

}  // namespace shardwire::engine
