#pragma once

#include <optional>
#include <string>

#include "tools/bench/cases.hpp"
#include "tools/synthetic/cluster.hpp"
#include "tools/synthetic/plain_socket.hpp"

// A benchmark across two hosts. For each case, `--connect` opens a connection and sends a job.
// `--listen` starts its volumes, answers with their facts, and ends them when the peer hangs up.
namespace shardwire::tools::bench {

/// Serves one case at a time, until a stop is requested.
void listen_for_cases(const BenchCommand& command);

/// Volumes on the listening host, which live as long as this does.
class RemoteCluster {
 public:
  /// With `timeout`, waits that long for the listener to start.
  RemoteCluster(const std::string& address, const std::string& token, const SyntheticVolumeJob& job,
                std::optional<Seconds> timeout);

  [[nodiscard]] const ClusterFacts& facts() const { return facts_; }

 private:
  PlainSocket socket_;
  ClusterFacts facts_;
};

}  // namespace shardwire::tools::bench
