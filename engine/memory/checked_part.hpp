#pragma once

#include "engine/quantize/block_layout.hpp"
#include "engine/records/manifest.hpp"
#include "layout/overlap.hpp"

namespace shardwire::engine {

/// A part that is fit to publish.
struct CheckedPart {
  Form form;  ///< As it would be served in place.
  layout::Footprint view;

  /// Makes the form describe a copy without gaps, of type `dtype`. Returns that copy's size.
  std::int64_t store_as(DType dtype);
};

/// Refuses a part whose tensor does not fit its slice, naming its key.
CheckedPart check_part(const Part& part, ValueKind kind = ValueKind::Tensor);

/// The shard of scales that goes with a shard of a weight. It is yet to be stored.
CheckedPart scales_of(const Form& weight, const BlockShape& block);

}  // namespace shardwire::engine
