#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "datapath/peers/data_path.hpp"
#include "engine/memory/change_tracker.hpp"
#include "engine/memory/checked_part.hpp"
#include "engine/memory/views.hpp"
#include "engine/memory/write_guard.hpp"
#include "engine/quantize/agreement.hpp"
#include "layout/copies.hpp"
#include "shardwire/volume.hpp"

namespace shardwire::engine {

/// A rank's parts as a manifest and registered memory. Those that are cast or copied get a place
/// in each snapshot buffer; the rest are served where they lie.
class Binding : Immovable {
 public:
  Binding(datapath::DataPath& data_path, const std::vector<Part>& parts,
          const ShareOptions& options);

  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  [[nodiscard]] const auto& encoded_places() const { return encoded_places_; }
  /// Whether this binding serves `parts` too: only what is copied may have moved.
  [[nodiscard]] bool serves(const std::vector<Part>& parts) const;
  /// Whether memory that it serves in place may have been freed or remapped since.
  [[nodiscard]] bool is_stale() const;
  [[nodiscard]] const std::set<Device>& gpus() const { return gpus_; }

  /// Null without `quantize`.
  [[nodiscard]] const auto& quantized() const { return quantized_; }

  [[nodiscard]] bool serves_in_place() const { return !in_place_.empty(); }
  /// Whether it also has copies, which stay readable while the rest is retracted.
  [[nodiscard]] bool is_partly_copied() const {
    return serves_in_place() && !buffer_sizes_.empty();
  }
  /// Whether it serves any of these bytes in place.
  [[nodiscard]] bool overlaps(std::span<const std::span<const std::byte>> memory) const;

  /// The tracking of `parts`, which it `serves`. None if all are copied.
  [[nodiscard]] std::shared_ptr<const TrackedParts> track(const std::vector<Part>& parts) const;
  /// For a new publication in `buffer`. It must not outlive the binding's use.
  [[nodiscard]] std::shared_ptr<WriteGuard> guard(std::uint32_t buffer,
                                                  std::shared_ptr<PublicationDigests> digests,
                                                  std::shared_ptr<const TrackedParts> tracked,
                                                  const Error& consequence,
                                                  WriteGuard::Scope scope) const;

  /// Lets go of the memory of those of `parts` that are copied.
  void disown_copied(std::vector<Part>& parts) const;

  [[nodiscard]] std::size_t buffers() const { return buffers_.size(); }
  /// For one that copies all, and has fewer than its manifest allows. It renews `encoded_places`.
  void add_buffer(datapath::DataPath& data_path);

  /// Gets the largest magnitudes of the pieces of blocks, and makes them those of whole blocks.
  using CombineMaxima = std::function<void(std::span<fp8::Magnitude>)>;
  /// Copies those of `parts` that are not served in place into a buffer. With `delta`, it returns
  /// what has changed. With `quantize`, it calls `combine` once.
  std::shared_ptr<const datapath::Changes> snapshot(const std::vector<Part>& parts,
                                                    std::uint32_t buffer, std::uint64_t version,
                                                    net::Reactor& reactor,
                                                    const CombineMaxima& combine = {});

 private:
  struct Bound {
    Part part;  ///< Holds the memory only if it is served in place.
    bool copied = false;
    std::size_t alias_of = 0;  ///< The first part that is the same view.
    bool takes_copy = false;   ///< False where it shares that of the part it aliases.
    std::size_t entry = 0;
    Device device;
    std::int64_t offset = 0;              ///< Of its copy, in a buffer.
    std::optional<std::size_t> scales{};  ///< Of a part that is quantised: their place in `bound_`.
  };

  using Buffer = std::map<Device, datapath::Block>;  ///< A copy stays on its tensor's device.

  /// Adds a shard of scales for each chosen part, to all three lists and to `bound_`.
  BlockLayout add_scales(const std::vector<bool>& chosen, std::vector<CheckedPart>& checked_parts,
                         std::vector<DType>& dtypes, std::vector<layout::Footprint>& views);
  void lay_out_copies(std::vector<CheckedPart>& checked_parts, const std::vector<DType>& dtypes);
  [[nodiscard]] Buffer allocate_buffer(datapath::DataPath& data_path) const;
  /// Where the entries lie for a buffer, given the regions and places of those served in place.
  void place_copies(const Buffer& buffer, std::span<const datapath::Region*> regions,
                    std::span<Place> places) const;
  void encode_known_places();
  void fill_manifest(const std::vector<CheckedPart>& checked_parts,
                     const std::vector<Registered>& registered);
  [[nodiscard]] std::int64_t digest_cost_of_all() const;

  std::vector<Bound> bound_;  ///< The parts, and then any scales.
  std::size_t part_count_;
  std::optional<BlockFP8> settings_;
  std::shared_ptr<const QuantizedShards> quantized_;
  std::vector<std::shared_ptr<datapath::Region>> regions_;
  std::shared_ptr<datapath::RemapWatch> watch_ = std::make_shared<datapath::RemapWatch>();
  std::map<Device, std::int64_t> buffer_sizes_;
  std::vector<Buffer> buffers_;
  std::optional<ChangeTracker> tracker_;
  std::set<Device> gpus_;
  Manifest manifest_;
  std::shared_ptr<const Bytes> encoded_places_;
  std::vector<layout::Extent> in_place_;                  ///< In order, and apart.
  std::vector<std::shared_ptr<const Sampler>> samplers_;  ///< By buffer.
  bool is_small_ = false;
};

}  // namespace shardwire::engine
