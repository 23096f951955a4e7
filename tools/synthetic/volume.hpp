#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "layout/mesh.hpp"
#include "shardwire/options.hpp"
#include "tools/checkpoint/model.hpp"

// A volume process that shares one rank's shard of a model filled with the test pattern. It is a
// hidden subcommand, which only the same build of the program starts.
namespace shardwire::tools {

inline constexpr const char* kSyntheticVolumeCommand = "synthetic-volume";
inline constexpr const char* kSyntheticModelName = "synthetic";
inline constexpr const char* kSyntheticVolumeReady = "ready";

/// Where the volumes keep their shards.
enum class SourceMemory : std::uint8_t { Volume, Caller, Cuda };

std::string_view to_string(SourceMemory memory);
SourceMemory parse_memory(std::string_view text);
/// `gpu` for Cuda, else the host.
Device device_for(SourceMemory memory, std::int64_t gpu);

/// It goes to the process's standard input, so that the token is never on a command line.
struct SyntheticVolumeJob {
  Model model;
  layout::MeshLayout layout;
  TransportOptions transport;
  SourceMemory memory = SourceMemory::Volume;
  std::int64_t gpu = 0;
  bool serves_plain_streams = false;
  std::string registry;
  std::int64_t rank = 0;
};

/// What a volume says once it is ready. Most of it lets a benchmark read without the engine.
struct VolumeFacts {
  std::int64_t register_nanoseconds = 0;  ///< Of sharing and publishing.
  std::string plain_address;              ///< Where `serve_ranges` runs.
  pid_t pid = 0;
  std::uint64_t shards_address = 0;
  std::uint64_t nonce_address = 0;  ///< Of a word that tells this process from any other.
  std::uint64_t nonce = 0;
};

/// Reads a job, prints `kSyntheticVolumeReady` and a line of facts or else what went wrong, and
/// serves while its parent lives.
void run_synthetic_volume();

}  // namespace shardwire::tools
