#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "datapath/memory/region.hpp"
#include "engine/records/manifest.hpp"
#include "gpu/kernels/digest.hpp"

namespace shardwire::engine {

/// As `gpu::add_hashes`, for the host's memory too.
void add_hashes(Device device, std::span<const gpu::Window> windows, std::uint32_t first_tag,
                std::span<std::uint64_t> sums);

/// Takes the fingerprints of a manifest's entries in one buffer. A fingerprint is a hash of the key
/// and of a sample of the shard, so it is the same wherever and however equal shards lie.
class Sampler {
 public:
  /// `regions` has one for each entry. They must outlive the sampler.
  Sampler(const Manifest& manifest, std::uint32_t buffer,
          std::span<const datapath::Region* const> regions);

  /// Fills `fingerprints` with those of the entries from `first` on.
  void measure(std::size_t first, std::span<std::uint64_t> fingerprints) const;
  /// Whether GPU memory has been freed. A kernel that read it would end all use of the GPU.
  [[nodiscard]] bool is_stale() const;

 private:
  std::vector<std::uint64_t> seeds_;
  std::map<Device, std::vector<gpu::Window>> windows_;  ///< In order of entry, which is their tag.
  std::set<const datapath::Region*> gpu_regions_;
};

}  // namespace shardwire::engine
