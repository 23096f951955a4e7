#pragma once

#include <deque>
#include <string>

#include "shardwire/client.hpp"
#include "shardwire/registry.hpp"
#include "tools/child_process.hpp"
#include "tools/synthetic_volume.hpp"

namespace shardwire::tools {

/// For a registry that only this process and its children use. It needs no token file.
std::string make_private_token();

/// A private registry, and a synthetic volume for each rank, all ready once it is constructed.
class SyntheticCluster {
 public:
  /// Fills in the job's registry, token and rank.
  explicit SyntheticCluster(SyntheticVolumeJob job);

  [[nodiscard]] Client connect(ClientOptions options) const;

 private:
  std::string token_ = make_private_token();
  Registry registry_;
  std::deque<ChildProcess> volumes_;
};

}  // namespace shardwire::tools
