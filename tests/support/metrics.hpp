#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>

#include "shardwire/metrics.hpp"

namespace shardwire::test {

/// The first series of that name which has all of `labels`.
inline Metric series(const Metrics& metrics, const std::string& name, const Labels& labels = {}) {
  for (const Metric& metric : metrics) {
    if (metric.name == name && std::ranges::includes(metric.labels, labels)) return metric;
  }
  throw std::out_of_range("there is no such series of " + name);
}

}  // namespace shardwire::test
