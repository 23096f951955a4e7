#include "engine/views.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/checked.hpp"
#include "core/tensor.hpp"
#include "core/text.hpp"
#include "layout/copies.hpp"

namespace shardwire::engine {
namespace {

/// The smallest page size: two bytes on one such page are on one page of any larger size too.
constexpr std::int64_t kPageBytes = 4096;

layout::Extent extent_of(const layout::Footprint& view) {
  StridedCopy copy{.source_offset = view.address, .run_length = view.element_size};
  for (std::size_t dim = 0; dim < view.shape.size(); ++dim) {
    copy.loops.push_back({view.shape[dim], view.strides[dim]});
  }
  return layout::extent(copy, layout::Side::Source);
}

std::vector<std::size_t> indices_of_filled(std::span<const layout::Footprint> views) {
  std::vector<std::size_t> indices;
  for (std::size_t i = 0; i < views.size(); ++i) {
    if (count_elements(views[i].shape) > 0) indices.push_back(i);
  }
  return indices;
}

}  // namespace

layout::Footprint footprint_of(const TensorView& view) {
  layout::Footprint footprint{std::bit_cast<std::int64_t>(view.data),
                              static_cast<std::int64_t>(element_size(view.dtype)), view.shape,
                              byte_strides(view)};
  // The stride of a dim of one element means nothing, and would hide that two views are the same.
  for (std::size_t dim = 0; dim < view.shape.size(); ++dim) {
    if (view.shape[dim] == 1) footprint.strides[dim] = 0;
  }
  if (extent_of(footprint).begin < 0) {
    invalid("the strides {} reach below address 0", format_shape(view.strides));
  }
  return footprint;
}

std::vector<std::size_t> find_twins(std::span<const layout::Footprint> views) {
  std::vector<std::size_t> order = indices_of_filled(views);
  std::ranges::stable_sort(order,
                           [&](auto left, auto right) { return views[left] < views[right]; });
  std::vector<std::size_t> twins(views.size());
  std::iota(twins.begin(), twins.end(), 0);
  for (std::size_t i = 1; i < order.size(); ++i) {
    if (views[order[i]] == views[order[i - 1]]) twins[order[i]] = twins[order[i - 1]];
  }
  return twins;
}

std::vector<Registered> register_views(endpoint::Endpoint& endpoint,
                                       std::span<const layout::Footprint> views,
                                       endpoint::Access access) {
  const bool published = access == endpoint::Access::Published;
  std::vector<layout::Extent> extents;
  extents.reserve(views.size());
  for (const layout::Footprint& view : views) extents.push_back(extent_of(view));
  std::vector<std::size_t> order = indices_of_filled(views);
  std::ranges::sort(order, {}, [&](std::size_t i) { return extents[i].begin; });

  std::vector<Registered> registered(views.size());
  for (auto first = order.begin(); first != order.end();) {
    layout::Extent joined = extents[*first];
    auto last = first;
    for (; last != order.end(); ++last) {
      // Peers may read all of a published region, so it takes in no bytes between the views.
      const std::int64_t reach = published ? joined.end : round_up(joined.end, kPageBytes) + 1;
      if (extents[*last].begin >= reach) break;
      joined.end = std::max(joined.end, extents[*last].end);
    }
    auto* data = std::bit_cast<std::byte*>(joined.begin);
    auto region = published ? endpoint.volume_memory().find(data, joined.size()) : nullptr;
    if (!region) region = endpoint.register_memory(data, joined.size(), access);
    for (; first != last; ++first) {
      registered[*first] = {region,
                            views[*first].address - std::bit_cast<std::int64_t>(region->data())};
    }
  }
  return registered;
}

bool same_form(const Part& left, const Part& right) {
  const TensorView& a = left.tensor;
  const TensorView& b = right.tensor;
  return left.key == right.key && left.slice == right.slice &&
         left.global_shape == right.global_shape && left.snapshot == right.snapshot &&
         a.dtype == b.dtype && a.shape == b.shape && a.strides == b.strides &&
         a.properties == b.properties;
}

}  // namespace shardwire::engine
