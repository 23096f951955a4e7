#pragma once

#include <array>
#include <vector>

#include "capi/boundary.hpp"
#include "capi/results.hpp"
#include "shardwire/client.hpp"

// Parts and tensors, from C and to it.
namespace shardwire::capi {

/// In the order of MemoryFormat.
inline constexpr std::array kMemoryFormats = {"contiguous", "channels_last", "preserve"};

/// Reads an array whose elements are as far apart as the caller's release made them.
std::vector<shardwire_part> read_parts(const shardwire_part* first, std::size_t count);
Part to_part(const shardwire_part& given);
std::vector<Part> to_parts(const shardwire_part* first, std::size_t count);
std::vector<Request> to_requests(const shardwire_part* first, std::size_t count);

// These point into their argument.
shardwire_part part_to_c(const Part& part, Arena& arena);
shardwire_values values_to_c(const std::vector<Value>& values, Arena& arena);

}  // namespace shardwire::capi
