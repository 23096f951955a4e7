#pragma once

#include <vector>

#include "layout/planning/planner.hpp"

namespace shardwire::layout {

/// Joins copies from one source: byte ranges that follow each other, and copies of one shape at
/// even distances, which become one with another loop. The result is ordered by source.
void merge_copies(std::vector<PlannedCopy>& copies);

}  // namespace shardwire::layout
