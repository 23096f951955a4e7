#include "tools/synthetic/cluster.hpp"

#include "core/checked.hpp"
#include "core/random.hpp"
#include "core/text.hpp"
#include "net/address.hpp"
#include "tools/cli/machine.hpp"
#include "tools/synthetic/codec.hpp"

namespace shardwire::tools {

std::string make_private_token() {
  return format_id(random_id()) + format_id(random_id());
}

void check_volume_count(const layout::MeshLayout& layout) {
  constexpr std::int64_t kMaxVolumes = 256;
  if (layout.world_size() <= kMaxVolumes) return;
  fail(ErrorCode::LimitExceeded, "bench starts at most {} volume processes, not {}", kMaxVolumes,
       layout.world_size());
}

SyntheticCluster::SyntheticCluster(SyntheticVolumeJob job, const RegistryOptions& options)
    : token_(options.token),
      registry_(options),
      facts_{.registry = registry_.address(), .host = net::host_identity()} {
  check_volume_count(job.layout);
  std::int64_t needed = 0;
  for (std::int64_t rank = 0; rank < job.layout.world_size(); ++rank) {
    needed = checked_add(needed, total_bytes(shard_model(job.model, job.layout, rank)));
  }
  check_memory_fits(needed, "the volumes");

  job.registry = facts_.registry;
  job.transport.token = token_;
  for (job.rank = 0; job.rank < job.layout.world_size(); ++job.rank) {
    volumes_.emplace_back(kSyntheticVolumeCommand).send(encode(job));
  }
  const Deadline deadline(kDefaultTimeout);
  constexpr std::string_view kActivity = "waiting for the volumes";
  for (std::size_t rank = 0; rank < volumes_.size(); ++rank) {
    const std::string answer = volumes_[rank].read_line(deadline, kActivity);
    if (answer != kSyntheticVolumeReady) {
      fail(ErrorCode::PeerLost, "volume {} did not start: {}", rank,
           answer.empty() ? "its process died" : answer);
    }
    facts_.volumes.push_back(decode<VolumeFacts>(volumes_[rank].read_line(deadline, kActivity)));
  }
}

Client SyntheticCluster::connect(ClientOptions options) const {
  options.transport.token = token_;
  return Client(registry_.address(), options);
}

}  // namespace shardwire::tools
