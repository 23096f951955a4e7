#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tools/bench/rows.hpp"
#include "tools/bench/team.hpp"
#include "tools/synthetic/volume.hpp"

// What the machine can do for the same bytes without shardwire. The fastest way is the ceiling.
namespace shardwire::tools::bench {

struct PlainWay {
  std::string name;
  std::function<void()> move_bytes;
  /// False if it moves as many bytes as the readers want, but in one piece.
  bool reshards = true;
};

/// A case that is ready to be pulled. It outlives the ways that are made from it.
struct Stage {
  const Reshard& reshard;
  const PartsByOwner& destinations;  ///< Each reader's lie in one block.
  const std::vector<VolumeFacts>& volumes;
  const std::string& token;
  Team& team;
};

/// Shards like the volumes', with the same data, in this process.
PartsByOwner make_twins(const Stage& stage, const Allocator& allocate, Device device = {});

/// Threaded loops of memcpy and of streaming stores, from memory that `allocate` makes.
std::vector<PlainWay> memory_copy_ways(const Stage& stage, const Allocator& allocate);
/// Threaded process_vm_readv from the volumes. None if the system forbids it.
std::vector<PlainWay> process_read_ways(const Stage& stage);
/// Blocking sockets to the volumes, with a thread at each end.
std::vector<PlainWay> socket_ways(const Stage& stage);
/// The CUDA driver's copies, from the memory of `source_gpu`.
std::vector<PlainWay> gpu_copy_ways(const Stage& stage, Device source_gpu);
/// The sum over the RDMA ports that `devices` select, in GB/s.
std::optional<double> line_rate(const std::vector<std::string>& devices);

}  // namespace shardwire::tools::bench
