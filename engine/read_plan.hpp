#pragma once

#include <map>
#include <memory>
#include <set>
#include <span>
#include <vector>

#include "endpoint/batch.hpp"
#include "engine/located.hpp"
#include "engine/views.hpp"

namespace shardwire::engine {

/// Refuses destinations that overlap, themselves or each other, unless they are the same view.
void check_destinations(std::span<const Request> requests);

/// The copies that fill some destinations, grouped by the lease that each is read under.
class ReadPlan : Immovable {
 public:
  /// One rank of a share, or the puts of one volume.
  class Supplier {
   public:
    endpoint::PeerAddress owner;
    std::uint64_t member = 0;  ///< 0 for puts.
    std::vector<ManifestPtr> manifests;

   private:
    friend class ReadPlan;
    struct Item {
      const Manifest* manifest;
      std::uint32_t place;
      std::shared_ptr<endpoint::Region> destination;
      StridedCopy copy;
      std::size_t value;
    };
    struct Batches {
      std::unique_ptr<endpoint::Batch> reads;
      std::unique_ptr<endpoint::Batch> digests;
    };
    std::vector<Item> reads_;
    std::vector<Item> digests_;
    std::map<std::uint32_t, Batches> by_buffer_;
  };

  /// `located[i]` is where `requests[i]` lies; one with no holders is left out. Refuses a request
  /// that does not fit its source. No byte moves and no peer is contacted.
  ReadPlan(endpoint::Endpoint& endpoint, Method method, std::span<const Request> requests,
           std::span<const Located> located);

  [[nodiscard]] const std::vector<Supplier>& suppliers() const { return suppliers_; }
  /// The destinations, new ones included, in the order of the requests.
  [[nodiscard]] const std::vector<Value>& values() const { return values_; }

  /// Whether a destination on a GPU has been freed since.
  [[nodiscard]] bool is_stale() const;

  /// The reads, given the buffer that each supplier's lease names.
  std::vector<endpoint::Batch*> batches(std::span<const std::uint32_t> buffers);
  /// Where one view is to receive keys that are not one tensor at the source, reads both and
  /// refuses them if they differ. Writes to no destination.
  void check_ties(std::span<const std::uint32_t> buffers, const Deadline& deadline);

 private:
  struct Tie {
    std::size_t first;
    std::size_t second;
    std::string keys;
  };

  Supplier& supplier_of(const Holder& holder);
  void add_copies(std::size_t value, const Located& located, const layout::Shard& destination,
                  const std::shared_ptr<endpoint::Region>& region);
  Supplier::Batches& batches_of(Supplier& supplier, std::uint32_t buffer);

  endpoint::Endpoint& endpoint_;
  Method method_;
  layout::Planner planner_;
  std::vector<Value> values_;
  std::map<std::uint64_t, std::size_t> owner_numbers_;
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::size_t> supplier_numbers_;
  std::vector<Supplier> suppliers_;
  std::vector<Tie> ties_;
  std::set<std::shared_ptr<endpoint::Region>> gpu_regions_;
};

}  // namespace shardwire::engine
