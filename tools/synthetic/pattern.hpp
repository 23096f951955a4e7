#pragma once

#include <vector>

#include "shardwire/tensor.hpp"

// Test data that depends only on a key and a position in the whole tensor, so that a reader can
// check its slice with no copy of the source. Parts are row-major and have a global shape.
// They may lie on a GPU.
namespace shardwire::tools {

bool on_gpu(const Part& part);

void fill_with_pattern(const std::vector<Part>& parts);
/// Throws, naming the first key with a wrong byte.
void verify_pattern(const std::vector<Part>& parts);
void clear_parts(const std::vector<Part>& parts);

}  // namespace shardwire::tools
