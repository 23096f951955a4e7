#pragma once

#include <cstdint>

#include "layout/mesh.hpp"
#include "shardwire/dtype.hpp"
#include "shardwire/slice.hpp"

// A safetensors header and the command's arguments count the values of packed FP4 and FP6, while
// the library counts whole elements. The two differ in the last dim, and for no other dtype.
namespace shardwire::tools {

Shape shape_in_values(Shape elements, DType dtype);

/// These refuse what would begin or end inside an element.
Shape shape_in_elements(Shape values, DType dtype);
Slice box_in_elements(Slice values, DType dtype);

/// Refuses a layout that gives `rank` other values than it gives elements.
void check_cuts(const layout::MeshLayout& mesh, std::int64_t rank, const Shape& elements,
                DType dtype);

}  // namespace shardwire::tools
