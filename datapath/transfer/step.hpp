#pragma once

#include <forward_list>
#include <optional>
#include <vector>

#include "datapath/transfer/peer_batch.hpp"
#include "layout/run_cursor.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::datapath {

/// As much of a batch as one job or one staging slot takes. All of it is read in the same way.
struct Step {
  /// An item, or a part of one.
  struct Piece {
    const ReadList::Item* item;
    const Pattern* pattern;
    std::int64_t slot_offset;  ///< Where it lies in a staging slot, at either end.
  };

  const PeerBatch* batch = nullptr;
  const Way* way = nullptr;
  std::uint32_t number = 0;  ///< The same in each run of the batch.
  std::vector<Piece> pieces;
  std::forward_list<Pattern> parts;  ///< Of the pieces that are not whole items.
  std::int64_t useful_bytes = 0;
  std::int64_t wire_bytes = 0;

  /// What the link reads: from the owner's `packed` slot, or into the reader's `staging` slot, if
  /// there is one of them.
  [[nodiscard]] std::vector<transport::Segment> segments(
      const transport::RemoteMemory* packed, const transport::Registration* staging) const;
  /// Whether its pieces are many, and a plain copy reads them, from `packed` if there is one.
  /// Making segments of them would then take longer than that.
  [[nodiscard]] bool is_copied_in_place(const transport::RemoteMemory* packed) const;
  void copy_in_place(const transport::RemoteMemory* packed, bool large) const;
  /// The request that has the owner fill a slot.
  [[nodiscard]] Bytes pack_request(PeerBatch::KeptLists& kept, wire::Packing packing) const;
  /// Copies from the reader's slot to the destinations. Returns the pieces' digests, where asked.
  std::vector<std::uint64_t> unpack(Region& slot, bool large) const;
};

/// Cuts a bound batch into steps as they are needed, so that a plan never holds them all.
class StepCutter {
 public:
  explicit StepCutter(const PeerBatch& batch) : batch_(&batch) {}

  /// The way of the next step; none at the end.
  [[nodiscard]] const Way* upcoming() const;
  Step next();

 private:
  /// Of the next item, or of as much of it as fits.
  const Pattern& take(Step& step, std::int64_t room);

  const PeerBatch* batch_;
  std::size_t way_ = 0;
  std::size_t item_ = 0;
  std::uint32_t steps_ = 0;
  std::int64_t cut_bytes_ = 0;
  std::optional<layout::RunCursor> cursor_;
};

}  // namespace shardwire::datapath
