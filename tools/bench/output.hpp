#pragma once

#include <string>
#include <vector>

#include "tools/bench/measure.hpp"
#include "tools/cli/record.hpp"

namespace shardwire::tools::bench {

/// The fields of the JSON and the columns of the CSV.
Record to_record(const Result& result, SourceMemory memory);

/// For people: a table with bars, or the details of a single result.
std::string describe(const std::vector<Result>& results);

}  // namespace shardwire::tools::bench
