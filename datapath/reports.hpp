#pragma once

#include <string_view>

#include "shardwire/report.hpp"

namespace shardwire::datapath {

/// That of a call which has moved nothing.
Report empty_report();

/// Each is a list of names, joined by '+'.
void add_nics(Traffic& total, std::string_view nics, std::string_view peer_nics);
/// Adds `part` to `total`, joining the names that differ.
void accumulate(Traffic& total, const Traffic& part);

/// Lists `source` in the report, and adds it to the report's totals.
void add_source(Report& report, const SourceTraffic& source);
/// Once all have been added.
void name_slowest_source(Report& report);

}  // namespace shardwire::datapath
