#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "endpoint/region.hpp"
#include "engine/manifest.hpp"
#include "gpu/copy.hpp"

namespace shardwire::engine {

/// Takes the fingerprints of a manifest's entries in one buffer. A fingerprint is a hash of the key
/// and of a sample of the shard, so it is the same wherever and however equal shards lie.
class Sampler {
 public:
  /// `regions` has one for each place of the buffer. They must outlive the sampler.
  Sampler(const Manifest& manifest, std::uint32_t buffer,
          std::span<const endpoint::Region* const> regions);

  /// Fills `fingerprints` with those of the entries from `first` on.
  void measure(std::size_t first, std::span<std::uint64_t> fingerprints) const;
  /// Whether GPU memory has been freed. A kernel that read it would end all use of the GPU.
  [[nodiscard]] bool is_stale() const;

 private:
  struct Window {
    const std::byte* data;
    std::int64_t stride;
    std::uint32_t entry;
    std::uint8_t elements;
    std::uint8_t element_size;
  };
  struct OnGpu {
    std::vector<gpu::Copy> copies;
    std::vector<Window> windows;  ///< One for each copy, which may have several like it.
  };

  static void add(const Window& window, std::uint64_t& fingerprint);

  std::vector<std::uint64_t> seeds_;
  std::vector<Window> on_host_;
  std::map<Device, OnGpu> on_gpus_;
  std::set<const endpoint::Region*> gpu_regions_;
};

/// What sets the fingerprints of one key apart from another's.
std::uint64_t seed_of(const Entry& entry);

}  // namespace shardwire::engine
