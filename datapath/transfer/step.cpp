#include "datapath/transfer/step.hpp"

#include <algorithm>
#include <utility>

#include "datapath/job_size.hpp"
#include "gpu/copy.hpp"
#include "layout/copies.hpp"
#include "layout/host_copy.hpp"
#include "transport/copy_list.hpp"

namespace shardwire::datapath {
namespace {

using layout::Side;

/// The piece's copy with its source in a staging slot.
StridedCopy from_slot(const Step::Piece& piece) {
  if (piece.bound->route.method != Method::Span) {
    return layout::packed(piece.copy, Side::Source, piece.slot_offset);
  }
  StridedCopy copy = piece.copy;
  copy.source_offset = piece.slot_offset;
  return copy;
}

/// The piece's copy with its destination in a staging slot.
StridedCopy into_slot(const Step::Piece& piece) {
  if (piece.bound->route.method != Method::Span) {
    return layout::packed(piece.copy, Side::Destination, piece.slot_offset);
  }
  return {piece.copy.source_offset, piece.slot_offset,
          layout::extent(piece.copy, Side::Source).size()};
}

}  // namespace

bool uses_owner_slot(const Batch::Bound& bound) {
  return bound.route.method == Method::Pack && !bound.model->owner_gathers;
}

std::vector<transport::Segment> Step::segments(const transport::RemoteMemory* packed,
                                               const transport::Registration* staging) const {
  if (packed != nullptr && staging != nullptr) {
    return {{packed, staging, {.run_length = wire_bytes}}};
  }
  std::vector<transport::Segment> segments;
  segments.reserve(pieces.size());
  for (const Piece& piece : pieces) {
    if (packed != nullptr) {
      segments.push_back({packed, piece.bound->destination, from_slot(piece)});
    } else if (staging != nullptr) {
      segments.push_back({piece.bound->source, staging, into_slot(piece)});
    } else {
      segments.push_back({piece.bound->source, piece.bound->destination, piece.copy});
    }
  }
  return segments;
}

Bytes Step::pack_request() const {
  wire::CopyListT request;
  for (const Piece& piece : pieces) {
    transport::append_copy(request, piece.bound->source->id(), piece.copy);
  }
  return net::encode(request);
}

std::vector<std::uint64_t> Step::unpack(const Batch& batch, Region& slot, bool large) const {
  if (const Device device = way().device; device.is_gpu()) {
    const std::byte* pinned = slot.pinned_on(device);
    std::vector<gpu::Copy> copies;
    copies.reserve(pieces.size());
    for (const Piece& piece : pieces) {
      copies.push_back(
          {pinned, batch.items()[piece.bound->item].destination->data(), from_slot(piece)});
    }
    gpu::run_copies(device, copies);
    return {};
  }
  std::vector<std::uint64_t> digests;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    const StridedCopy copy = from_slot(pieces[i]);
    if (const auto& destination = batch.items()[pieces[i].bound->item].destination) {
      layout::copy_on_host(copy, slot.data(), destination->data(),
                           large ? layout::Reuse::Later : layout::Reuse::Soon);
    } else {
      digests.resize(pieces.size());
      digests[i] = layout::digest_on_host(copy, slot.data());
    }
  }
  return digests;
}

const Batch::Bound* StepCutter::upcoming() const {
  return position_ < batch_->bound().size() ? &batch_->bound()[position_] : nullptr;
}

Step StepCutter::next() {
  const Batch::Bound& first = *upcoming();
  const bool spans = first.route.method == Method::Span;
  const std::int64_t capacity =
      first.route.staged || uses_owner_slot(first)
          ? kSlotBytes
          : job_capacity(*first.model, batch_->useful_bytes() - cut_bytes_);
  Step step;
  while (step.pieces.size() < first.model->job_segments &&
         !is_nearly_full(step.wire_bytes, capacity)) {
    const Batch::Bound* bound = upcoming();
    if (bound == nullptr || !same_way(*bound, first)) break;
    if (!cursor_) cursor_.emplace(batch_->items()[bound->item].copy);
    const std::int64_t room = capacity - step.wire_bytes;
    StridedCopy copy =
        spans ? cursor_->take_span(room, bound->route.span_depth) : cursor_->take(room);
    const std::int64_t useful = layout::total_bytes(copy);
    const std::int64_t wire = spans ? layout::extent(copy, Side::Source).size() : useful;
    step.pieces.push_back({bound, std::move(copy), step.wire_bytes});
    step.useful_bytes += useful;
    step.wire_bytes += wire;
    if (cursor_->done()) {
      cursor_.reset();
      ++position_;
    }
  }
  cut_bytes_ += step.useful_bytes;
  return step;
}

}  // namespace shardwire::datapath
