#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "shardwire/client.hpp"
#include "shardwire/registry.hpp"
#include "tools/cli/child_process.hpp"
#include "tools/synthetic/volume.hpp"

namespace shardwire::tools {

/// For a registry that only this process and its children use. It needs no token file.
std::string make_private_token();

/// Throws LimitExceeded if a process for each rank would be too many.
void check_volume_count(const layout::MeshLayout& layout);

struct ClusterFacts {
  std::string registry;
  std::uint64_t host = 0;  ///< The volumes' `net::host_identity`.
  std::vector<VolumeFacts> volumes;
};

/// A registry, and a synthetic volume for each rank, all ready once it is constructed.
class SyntheticCluster {
 public:
  /// Fills in the job's registry, token and rank.
  explicit SyntheticCluster(SyntheticVolumeJob job,
                            const RegistryOptions& options = {.token = make_private_token()});

  [[nodiscard]] const ClusterFacts& facts() const { return facts_; }
  [[nodiscard]] Client connect(ClientOptions options) const;

 private:
  std::string token_;
  Registry registry_;
  std::deque<ChildProcess> volumes_;
  ClusterFacts facts_;
};

}  // namespace shardwire::tools
