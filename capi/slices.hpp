#pragma once

#include "capi/boundary.hpp"
#include "capi/results.hpp"
#include "shardwire/slice.hpp"

namespace shardwire::capi {

Shape to_shape(const std::int64_t* numbers, std::size_t dims, std::string_view name);
/// `given` has been through `read_struct`.
AnySlice to_slice(const shardwire_slice& given);
/// Points into `box`.
shardwire_slice box_to_c(const Slice& box, Arena& arena);
/// Points into `slice`, whose key has `dims` dims.
shardwire_slice slice_to_c(const AnySlice& slice, std::size_t dims, Arena& arena);

}  // namespace shardwire::capi
