#pragma once

#include <optional>
#include <vector>

#include "datapath/transfer/peer_batch.hpp"
#include "layout/run_cursor.hpp"

namespace shardwire::datapath {

/// As much of a batch as one job or one staging slot takes. All of it is read in the same way.
struct Step {
  struct Item {
    const PeerBatch::Bound* bound;
    StridedCopy copy;
    std::int64_t slot_offset;  ///< Where it lies in a staging slot, at either end.
  };

  std::vector<Item> items;
  std::int64_t useful_bytes = 0;
  std::int64_t wire_bytes = 0;

  [[nodiscard]] const PeerBatch::Bound& way() const { return *items.front().bound; }

  /// What the link reads: from the owner's `packed` slot if there is one, and into the reader's
  /// `staging` slot if there is one.
  [[nodiscard]] std::vector<transport::Segment> segments(
      const transport::RemoteMemory* packed, const transport::Registration* staging) const;
  /// The request that has the owner fill a slot.
  [[nodiscard]] Bytes pack_request() const;
  /// Copies from the reader's slot to the destinations. Returns the pieces' digests, where asked.
  std::vector<std::uint64_t> unpack(const PeerBatch& batch, Region& slot, bool large) const;
};

/// Whether the owner fills a staging slot for this item, as opposed to the link gathering it.
bool uses_owner_slot(const PeerBatch::Bound& bound);

/// Cuts a bound batch into steps as they are needed, so that a plan never holds them all.
class StepCutter {
 public:
  explicit StepCutter(const PeerBatch& batch) : batch_(&batch) {}

  /// The item that the next step starts with; none at the end.
  [[nodiscard]] const PeerBatch::Bound* upcoming() const;
  Step next();

 private:
  const PeerBatch* batch_;
  std::size_t position_ = 0;
  std::int64_t cut_bytes_ = 0;
  std::optional<layout::RunCursor> cursor_;
};

}  // namespace shardwire::datapath
