#include "tools/synthetic_cluster.hpp"

#include "core/fail.hpp"
#include "core/random.hpp"

namespace shardwire::tools {

std::string make_private_token() {
  return fmt::format("{:016x}{:016x}", random_id(), random_id());
}

SyntheticCluster::SyntheticCluster(SyntheticVolumeJob job) : registry_({.token = token_}) {
  job.registry = registry_.address();
  job.transport.token = token_;
  for (job.rank = 0; job.rank < job.layout.world_size(); ++job.rank) {
    volumes_.emplace_back(kSyntheticVolumeCommand).send(encode(job));
  }
  const Deadline deadline(kDefaultTimeout);
  for (std::size_t rank = 0; rank < volumes_.size(); ++rank) {
    const std::string answer = volumes_[rank].read_line(deadline, "waiting for the volumes");
    if (answer != kSyntheticVolumeReady) {
      fail(ErrorCode::PeerLost, "volume {} did not start: {}", rank,
           answer.empty() ? "its process died" : answer);
    }
  }
}

Client SyntheticCluster::connect(ClientOptions options) const {
  options.transport.token = token_;
  return Client(registry_.address(), options);
}

}  // namespace shardwire::tools
