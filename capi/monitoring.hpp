#pragma once

#include <functional>

#include "capi/boundary.hpp"
#include "shardwire/metrics.hpp"

namespace shardwire::capi {

shardwire_status add_metrics(shardwire_metrics* metrics, const char* const* labels,
                             const std::function<Metrics(const Labels&)>& read);

}  // namespace shardwire::capi
