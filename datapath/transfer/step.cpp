#include "datapath/transfer/step.hpp"

#include <algorithm>
#include <utility>

#include "gpu/copy.hpp"
#include "gpu/devices.hpp"
#include "layout/copies.hpp"
#include "layout/host_copy.hpp"
#include "transport/copy_list.hpp"

namespace shardwire::datapath {
namespace {

using layout::Side;

/// A shorter list costs no more to send again than to keep and forget.
constexpr std::size_t kShortestKeptList = 16;
constexpr std::size_t kManyPieces = 128;

StridedCopy moved(StridedCopy copy, std::int64_t at_source, std::int64_t at_destination) {
  copy.source_offset += at_source;
  copy.destination_offset += at_destination;
  return copy;
}

/// A piece's copy out of a staging slot, and what to add to its source offset.
std::pair<const StridedCopy*, std::int64_t> from_slot(const Step::Piece& piece, const Way& way) {
  if (way.route.method != Method::Span) return {&piece.pattern->unpacked, piece.slot_offset};
  return {&piece.pattern->copy, piece.slot_offset - piece.pattern->source.begin};
}

/// Adds the read of a span into a slot, as part of the one before if it lies behind that.
void add_span(std::vector<transport::Segment>& segments, const transport::Segment& span) {
  if (!segments.empty() && segments.back().source == span.source) {
    StridedCopy& last = segments.back().copy;
    const std::int64_t distance = span.copy.destination_offset - last.destination_offset;
    if (span.copy.source_offset - last.source_offset == distance) {
      last.run_length = distance + span.copy.run_length;
      return;
    }
  }
  segments.push_back(span);
}

void prefetch_destination(const Step& step, std::size_t piece) {
  if (piece >= step.pieces.size() || step.pieces[piece].pattern->bytes > kKiB) return;
  layout::prefetch(step.pieces[piece].pattern->copy, Side::Destination,
                   step.batch->list().destination(*step.pieces[piece].item).data);
}

}  // namespace

std::vector<transport::Segment> Step::segments(const transport::RemoteMemory* packed,
                                               const transport::Registration* staging) const {
  std::vector<transport::Segment> segments;
  if (way->route.method != Method::Span) segments.reserve(pieces.size());
  const transport::RemoteMemory* source = packed;
  for (const auto& [item, pattern, slot_offset] : pieces) {
    const auto [region, offset] = item->source;
    if (packed == nullptr && (source == nullptr || source->id() != region)) {
      source = &batch->source(*way, region);
    }
    if (staging == nullptr) {
      const Destination& to = batch->list().destination(*item);
      segments.push_back({source, to.region->registration(*way->link->transport),
                          packed != nullptr ? moved(pattern->unpacked, slot_offset, to.offset)
                                            : moved(pattern->copy, offset, to.offset)});
    } else if (way->route.method == Method::Span) {
      add_span(
          segments,
          {source, staging, {offset + pattern->source.begin, slot_offset, pattern->source.size()}});
    } else {
      segments.push_back(
          {source, staging,
           layout::packed(moved(pattern->copy, offset, 0), Side::Destination, slot_offset)});
    }
  }
  return segments;
}

bool Step::is_copied_in_place(const transport::RemoteMemory* packed) const {
  if (pieces.size() < kManyPieces || way->route.staged || way->device.is_gpu() ||
      batch->flow() == Flow::Write) {
    return false;
  }
  // The regions of one way are all mapped, or none is.
  if (packed == nullptr) packed = &batch->source(*way, pieces.front().item->source.region);
  return packed->mapping() != nullptr;
}

void Step::copy_in_place(const transport::RemoteMemory* packed, bool large) const {
  const layout::Reuse reuse = large ? layout::Reuse::Later : layout::Reuse::Soon;
  const transport::RemoteMemory* source = packed;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    const auto& [item, pattern, slot_offset] = pieces[i];
    std::byte* to = batch->list().destination(*item).data;
    prefetch_destination(*this, i + layout::kCopiesAhead);
    if (packed != nullptr) {
      layout::copy_on_host(pattern->unpacked, packed->mapping() + slot_offset, to, reuse);
      continue;
    }
    const auto [region, offset] = item->source;
    if (source == nullptr || source->id() != region) source = &batch->source(*way, region);
    const Piece& ahead = pieces[std::min(i + layout::kCopiesAhead, pieces.size() - 1)];
    if (ahead.item->source.region == region) {
      layout::prefetch(ahead.pattern->copy, Side::Source,
                       source->mapping() + ahead.item->source.offset);
    }
    layout::copy_on_host(pattern->copy, source->mapping() + offset, to, reuse);
  }
}

Bytes Step::pack_request(PeerBatch::KeptLists& kept, wire::Packing packing) const {
  transport::CopyListWriter request;
  request.list().packing = packing;
  request.list().on_gpu = way->slots.owner.is_gpu();
  request.list().changes = batch->base().changes;
  request.list().bases = batch->base().bases;
  if (kept.id != 0 && pieces.size() >= kShortestKeptList) {
    request.list().batch = kept.id;
    request.list().step = number;
    kept.asked = true;
  }
  if (!kept.steps.contains(number)) {
    for (const Piece& piece : pieces) request.add(piece.item->source, piece.pattern->copy);
  }
  return net::encode(request.list());
}

std::vector<std::uint64_t> Step::unpack(Region& slot, bool large) const {
  const bool on_gpu = way->device.is_gpu();
  const std::byte* staged = slot.seen_from(way->device);
  if (slot.device().is_gpu() && !way->model.gpu_kernel) gpu::flush_remote_writes(slot.device());
  std::vector<gpu::Copy> gpu_copies;
  std::vector<std::uint64_t> digests;
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    const auto [copy, offset] = from_slot(pieces[i], *way);
    const Destination& to = batch->list().destination(*pieces[i].item);
    if (on_gpu) {
      gpu_copies.push_back({staged, to.region->data(), moved(*copy, offset, to.offset)});
    } else if (to.region) {
      prefetch_destination(*this, i + layout::kCopiesAhead);
      layout::copy_on_host(*copy, staged + offset, to.data,
                           large ? layout::Reuse::Later : layout::Reuse::Soon);
    } else {
      digests.resize(pieces.size());
      digests[i] = layout::digest_on_host(moved(*copy, offset, to.offset), staged);
    }
  }
  if (on_gpu) gpu::run_copies(way->device, gpu_copies);
  return digests;
}

const Way* StepCutter::upcoming() const {
  return way_ < batch_->ways().size() ? &batch_->ways()[way_] : nullptr;
}

const Pattern& StepCutter::take(Step& step, std::int64_t room) {
  const Route& route = step.way->route;
  const bool spans = route.method == Method::Span;
  const Pattern& whole = batch_->list().pattern(step.way->items[item_]);
  const bool in_one_piece =
      !spans || route.span_depth >= whole.copy.loops.size() || whole.source.size() == whole.bytes;
  if (!cursor_ && in_one_piece && (spans ? whole.source.size() : whole.bytes) <= room) {
    ++item_;
    return whole;
  }
  if (!cursor_) cursor_.emplace(whole.copy);
  const std::size_t depth = in_one_piece ? kMaxLoops : route.span_depth;
  step.parts.emplace_front(spans ? cursor_->take_span(room, depth) : cursor_->take(room));
  if (cursor_->done()) {
    cursor_.reset();
    ++item_;
  }
  return step.parts.front();
}

Step StepCutter::next() {
  const Way& way = *upcoming();
  const ReadList& list = batch_->list();
  const bool spans = way.route.method == Method::Span;
  const std::int64_t capacity = way.route.uses_slot()
                                    ? way.slot_bytes()
                                    : job_capacity(way.model, batch_->useful_bytes() - cut_bytes_);
  // Pieces that reach the link as one range are no more work for it, however many they are.
  const bool one_range = way.route.staged && way.route.owner_slot;
  Step step{.batch = batch_, .way = &way, .number = steps_++};
  for (std::size_t segments = 0; item_ < way.items.size() && segments < way.model.job_segments &&
                                 !is_nearly_full(step.wire_bytes, capacity);) {
    const ReadList::Item& item = way.items[item_];
    bool joins = false;
    if (way.route.joined && !cursor_ && !step.pieces.empty()) {
      const std::int64_t gap = list.gap_between(*step.pieces.back().item, item);
      joins = joins_range(gap, list.pattern(item).bytes) && gap < capacity / 16;
      if (joins) step.wire_bytes += gap;
    }
    const Pattern& pattern = take(step, capacity - step.wire_bytes);
    step.pieces.push_back({&item, &pattern, step.wire_bytes});
    step.useful_bytes += pattern.bytes;
    step.wire_bytes += spans ? pattern.source.size() : pattern.bytes;
    if (!joins && !one_range) ++segments;
  }
  if (item_ == way.items.size()) {
    ++way_;
    item_ = 0;
  }
  cut_bytes_ += step.useful_bytes;
  return step;
}

}  // namespace shardwire::datapath
