// The cases of registry_bench, which its usage describes. Each prints its figures.
#pragma once

#include <cstdint>

#include "tests/registry/bench_site.hpp"

namespace shardwire::test {

void measure_keys(const Site& site, std::int64_t count);
void measure_traffic(const Site& site, std::int64_t ranks);

void measure_shards(const Site& site, std::int64_t count);
void measure_cycles(const Site& site, std::int64_t count);
void measure_crowd(const Site& site, std::int64_t ranks);

}  // namespace shardwire::test
