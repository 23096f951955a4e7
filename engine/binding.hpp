#pragma once

#include <map>
#include <memory>
#include <set>
#include <vector>

#include "endpoint/endpoint.hpp"
#include "engine/source.hpp"
#include "engine/views.hpp"
#include "shardwire/volume.hpp"

namespace shardwire::engine {

/// A rank's parts as a manifest and registered memory. Those that are cast or copied get a place
/// in each snapshot buffer; the rest are served where they lie.
class Binding : Immovable {
 public:
  Binding(endpoint::Endpoint& endpoint, const std::vector<Part>& parts,
          const ShareOptions& options);

  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  /// Whether this binding serves `parts` too: only what is copied may have moved.
  [[nodiscard]] bool serves(const std::vector<Part>& parts) const;
  /// Whether memory that it serves in place may have been freed or remapped since.
  [[nodiscard]] bool is_stale() const;
  [[nodiscard]] const std::set<Device>& gpus() const { return gpus_; }

  /// Copies those of `parts` that are not served in place into a buffer.
  void snapshot(const std::vector<Part>& parts, std::uint32_t buffer, net::Reactor& reactor) const;

 private:
  struct Bound {
    Part part;  ///< Holds the memory only if it is served in place.
    bool copied = false;
    std::size_t twin = 0;     ///< The first part that is the same view.
    bool takes_copy = false;  ///< False where it shares its twin's.
    std::size_t entry = 0;
    Device device;
  };

  /// Returns the size of a buffer on each device.
  std::map<Device, std::int64_t> lay_out_copies(std::vector<Source>& sources,
                                                const ShareOptions& options);
  void fill_manifest(std::vector<Source> sources, const std::vector<Registered>& registered);

  std::vector<Bound> bound_;
  std::vector<std::shared_ptr<endpoint::Region>> regions_;
  std::shared_ptr<endpoint::RemapWatch> watch_ = std::make_shared<endpoint::RemapWatch>();
  /// A copy stays on its tensor's device, so a buffer has a block on each.
  std::vector<std::map<Device, endpoint::Block>> buffers_;
  std::set<Device> gpus_;
  Manifest manifest_;
};

}  // namespace shardwire::engine
