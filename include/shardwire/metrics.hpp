#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "shardwire/export.h"

namespace shardwire {

/// Prometheus labels: names and their values.
using Labels = std::map<std::string, std::string>;

/// As in Prometheus: a running total, a current level, or a distribution of durations.
enum class MetricKind : std::uint8_t { Counter = 0, Gauge = 1, Histogram = 2 };

/// How many of a histogram's durations were at most `up_to`.
struct Bucket {
  double up_to = 0;         ///< In seconds. The last bucket's is infinite.
  std::uint64_t count = 0;  ///< Includes those of the buckets before it.
};

/// One series at one moment.
struct Metric {
  std::string name{};  ///< Without the "shardwire_" and "_total" that Prometheus text adds.
  MetricKind kind = MetricKind::Counter;
  std::string help{};
  Labels labels{};
  std::uint64_t value = 0;  ///< Of a histogram, how many times it has observed.
  double sum = 0;           ///< Those times added up, in seconds.
  std::vector<Bucket> buckets{};
};

/// What an object's `metrics(labels)` returns. Each has those labels, and the object's `role` and
/// random `id`. Only `id` may be replaced, and an empty value leaves a label out.
using Metrics = std::vector<Metric>;

/// Prometheus's text format, version 0.0.4. A scrape must name each metric once, so join the
/// metrics of several objects and not their texts. Refuses a series that is given twice.
SHARDWIRE_API std::string prometheus_text(const Metrics& metrics);

}  // namespace shardwire
