#include "engine/catalog/presence.hpp"

#include <sys/utsname.h>
#include <unistd.h>

#include "engine/records/record_keys.hpp"
#include "engine/records_generated.h"
#include "net/rpc/message.hpp"

namespace shardwire::engine {

void announce_process(registry::Directory& directory, const std::string& key, VolumeId id,
                      const std::string& address) {
  utsname system{};
  ::uname(&system);
  const record::ProcessT process{
      .id = id, .host = system.nodename, .pid = ::getpid(), .address = address};
  directory.post({.writes = {{key, net::encode(process)}}});
}

void announce_volume(registry::Directory& directory, const datapath::PeerAddress& volume) {
  announce_process(directory, record_keys::volume(volume.id), volume.id, volume.address);
}

}  // namespace shardwire::engine
