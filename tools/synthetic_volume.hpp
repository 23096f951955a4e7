#pragma once

#include <cstdint>
#include <string>

#include "layout/mesh.hpp"
#include "shardwire/options.hpp"
#include "tools/model.hpp"

// A volume process that shares one rank's shard of a model filled with the test pattern. It is a
// hidden subcommand, which only the same build of the program starts.
namespace shardwire::tools {

inline constexpr const char* kSyntheticVolumeCommand = "synthetic-volume";
inline constexpr const char* kSyntheticModelName = "synthetic";
inline constexpr const char* kSyntheticVolumeReady = "ready";

struct SyntheticVolumeJob {
  Model model;
  layout::MeshLayout layout;
  TransportOptions transport;
  bool in_volume_memory = true;
  std::string registry;
  std::int64_t rank = 0;
};

/// For the process's standard input. The token is in it, and so never on a command line.
std::string encode(SyntheticVolumeJob job);

/// Reads a job, prints `kSyntheticVolumeReady` or what went wrong, and serves while its parent
/// lives.
void run_synthetic_volume();

}  // namespace shardwire::tools
