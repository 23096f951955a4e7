#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tools/bench/fork_join_pool.hpp"
#include "tools/bench/rows.hpp"
#include "tools/synthetic/volume.hpp"

// Baselines: ways to move the same bytes without shardwire. The fastest is the ceiling.
namespace shardwire::tools::bench {

struct Baseline {
  std::string name;
  std::function<void()> move_bytes;
  /// False if it moves as many bytes as the readers want, but in one piece.
  bool reshards = true;
};

/// A case that is ready to be pulled. It outlives the baselines that are made from it.
struct PreparedCase {
  const Reshard& reshard;
  const PartsByOwner& destinations;  ///< Each reader's lie in one block.
  const std::vector<VolumeFacts>& volumes;
  const std::string& token;
  ForkJoinPool& pool;
};

/// Shards like the volumes', with the same data, in this process.
PartsByOwner copy_shards(const PreparedCase& prepared, const Allocator& allocate,
                         Device device = {});

/// Threaded loops of memcpy and of streaming stores, from memory that `allocate` makes.
std::vector<Baseline> memory_copy_baselines(const PreparedCase& prepared,
                                            const Allocator& allocate);
/// Threaded process_vm_readv from the volumes. None if the system forbids it.
std::vector<Baseline> process_read_baselines(const PreparedCase& prepared);
/// Blocking sockets to the volumes, with a thread at each end.
std::vector<Baseline> socket_baselines(const PreparedCase& prepared);
/// The CUDA driver's copies, from the memory of `source_gpu`.
std::vector<Baseline> gpu_copy_baselines(const PreparedCase& prepared, Device source_gpu);
/// The sum over the RDMA ports that `devices` select, in GB/s.
std::optional<double> line_rate(const std::vector<std::string>& devices);

}  // namespace shardwire::tools::bench
