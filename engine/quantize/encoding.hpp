#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <vector>

#include "engine/quantize/block_layout.hpp"
#include "net/rpc/reactor.hpp"
#include "shardwire/device.hpp"
#include "shardwire/quantize.hpp"

namespace shardwire::engine {

/// Where one shard's values lie, and where its codes and scales go, all on one device.
struct ShardMemory {
  Device device;
  std::uint64_t values = 0;
  fp8::Comparison codes;   ///< `first` is set even if nothing is compared.
  fp8::Comparison scales;  ///< The same.
};

/// The quantising of one version. Between its two passes, the maxima of pieces that share a block
/// must be combined.
class Encoding {
 public:
  /// Runs the first pass. Refuses a NaN or an infinity, naming its key.
  Encoding(const BlockLayout& layout, const BlockFP8& settings, std::span<const ShardMemory> shards,
           net::Reactor& reactor);

  /// For each piece of the layout.
  [[nodiscard]] std::span<fp8::Magnitude> maxima() { return maxima_; }
  void finish();

 private:
  void run(fp8::Pass pass);

  fp8::ScaleRule rule_;
  net::Reactor* reactor_;
  std::map<Device, std::vector<fp8::Rectangle>> rectangles_;
  std::vector<fp8::Magnitude> maxima_;
};

}  // namespace shardwire::engine
