#include "datapath/transfer/step.hpp"

#include <utility>

#include "gpu/copy.hpp"
#include "layout/copies.hpp"
#include "layout/host_copy.hpp"
#include "transport/copy_list.hpp"

namespace shardwire::datapath {
namespace {

using layout::Side;

/// The piece's copy with its source in a staging slot.
StridedCopy from_slot(const Step::Item& item) {
  if (item.bound->route.method != Method::Span) {
    return layout::packed(item.copy, Side::Source, item.slot_offset);
  }
  StridedCopy copy = item.copy;
  copy.source_offset = item.slot_offset;
  return copy;
}

/// The piece's copy with its destination in a staging slot.
StridedCopy into_slot(const Step::Item& item) {
  if (item.bound->route.method != Method::Span) {
    return layout::packed(item.copy, Side::Destination, item.slot_offset);
  }
  return {item.copy.source_offset, item.slot_offset,
          layout::extent(item.copy, Side::Source).size()};
}

}  // namespace

bool uses_owner_slot(const PeerBatch::Bound& bound) {
  return bound.route.method == Method::Pack && !bound.model->owner_gathers;
}

std::vector<transport::Segment> Step::segments(const transport::RemoteMemory* packed,
                                               const transport::Registration* staging) const {
  if (packed != nullptr && staging != nullptr) {
    return {{packed, staging, {.run_length = wire_bytes}}};
  }
  std::vector<transport::Segment> segments;
  segments.reserve(items.size());
  for (const Item& item : items) {
    if (packed != nullptr) {
      segments.push_back({packed, item.bound->destination, from_slot(item)});
    } else if (staging != nullptr) {
      segments.push_back({item.bound->source, staging, into_slot(item)});
    } else {
      segments.push_back({item.bound->source, item.bound->destination, item.copy});
    }
  }
  return segments;
}

Bytes Step::pack_request() const {
  wire::CopyListT request;
  for (const Item& item : items) {
    transport::append_copy(request, item.bound->source->id(), item.copy);
  }
  return net::encode(request);
}

std::vector<std::uint64_t> Step::unpack(const PeerBatch& batch, Region& slot, bool large) const {
  if (const Device device = way().device; device.is_gpu()) {
    const std::byte* pinned = slot.pinned_on(device);
    std::vector<gpu::Copy> copies;
    copies.reserve(items.size());
    for (const Item& item : items) {
      copies.push_back(
          {pinned, batch.items()[item.bound->item].destination->data(), from_slot(item)});
    }
    gpu::run_copies(device, copies);
    return {};
  }
  std::vector<std::uint64_t> digests;
  for (std::size_t i = 0; i < items.size(); ++i) {
    const StridedCopy copy = from_slot(items[i]);
    if (const auto& destination = batch.items()[items[i].bound->item].destination) {
      layout::copy_on_host(copy, slot.data(), destination->data(),
                           large ? layout::Reuse::Later : layout::Reuse::Soon);
    } else {
      digests.resize(items.size());
      digests[i] = layout::digest_on_host(copy, slot.data());
    }
  }
  return digests;
}

const PeerBatch::Bound* StepCutter::upcoming() const {
  return position_ < batch_->bound().size() ? &batch_->bound()[position_] : nullptr;
}

Step StepCutter::next() {
  const PeerBatch::Bound& first = *upcoming();
  const bool spans = first.route.method == Method::Span;
  const std::int64_t capacity =
      first.route.staged || uses_owner_slot(first)
          ? kSlotBytes
          : job_capacity(*first.model, batch_->useful_bytes() - cut_bytes_);
  Step step;
  while (step.items.size() < first.model->job_segments &&
         !is_nearly_full(step.wire_bytes, capacity)) {
    const PeerBatch::Bound* bound = upcoming();
    if (bound == nullptr || !same_way(*bound, first)) break;
    if (!cursor_) cursor_.emplace(batch_->items()[bound->item].copy);
    const std::int64_t room = capacity - step.wire_bytes;
    StridedCopy copy =
        spans ? cursor_->take_span(room, bound->route.span_depth) : cursor_->take(room);
    const std::int64_t useful = layout::total_bytes(copy);
    const std::int64_t wire = spans ? layout::extent(copy, Side::Source).size() : useful;
    step.items.push_back({bound, std::move(copy), step.wire_bytes});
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
