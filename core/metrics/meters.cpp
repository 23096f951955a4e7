#include "core/metrics/meters.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/fail.hpp"

namespace shardwire {

void Histogram::observe(Seconds time) noexcept {
  const auto bucket = std::ranges::lower_bound(kBounds, time.count()) - kBounds.begin();
  counts_[bucket].fetch_add(1, std::memory_order_relaxed);
  sum_.fetch_add(time.count(), std::memory_order_relaxed);
}

void CallMeter::count_failure() {
  const std::size_t index = static_cast<std::size_t>(current_error().code()) - 1;
  if (index < failures_.size()) ++failures_[index];  // A caller's callback may throw any number.
}

void MetricList::counter(std::string name, std::string help, std::uint64_t value, Labels labels) {
  metrics_.push_back(
      {std::move(name), MetricKind::Counter, std::move(help), std::move(labels), value});
}

void MetricList::gauge(std::string name, std::string help, std::uint64_t value) {
  metrics_.push_back({std::move(name), MetricKind::Gauge, std::move(help), {}, value});
}

void MetricList::histogram(std::string name, std::string help, const Histogram& histogram,
                           Labels labels) {
  Metric metric{std::move(name), MetricKind::Histogram, std::move(help), std::move(labels)};
  // The total comes from the buckets, so they agree even while others record.
  for (std::size_t i = 0; i < histogram.counts_.size(); ++i) {
    metric.value += histogram.counts_[i];
    const bool last = i == Histogram::kBounds.size();
    metric.buckets.push_back(
        {last ? std::numeric_limits<double>::infinity() : Histogram::kBounds[i], metric.value});
  }
  metric.sum = histogram.sum_;
  metrics_.push_back(std::move(metric));
}

void MetricList::calls(const std::string& call, const CallMeter& meter) {
  histogram("call_seconds", "How long the calls took that succeeded.", meter.time_,
            {{"call", call}});
  // Zeros too: a series that appears with its first failure shows no increase.
  for (std::size_t i = 0; i < meter.failures_.size(); ++i) {
    const std::string code(to_string(static_cast<ErrorCode>(i + 1)));
    counter("failures", "Calls that failed, by error code.", meter.failures_[i],
            {{"call", call}, {"code", code}});
  }
}

Metrics MetricList::labelled(std::string_view role, const std::string& id, const Labels& more) && {
  for (const char* taken : {"role", "call", "code", "transport", "le"}) {
    if (more.contains(taken)) invalid("the label '{}' is shardwire's own; use another name", taken);
  }
  Labels common = more;
  common.emplace("role", role);
  common.emplace("id", id);
  std::erase_if(common, [](const auto& label) { return label.second.empty(); });
  for (Metric& metric : metrics_) metric.labels.insert(common.begin(), common.end());
  return std::move(metrics_);
}

Counters MetricList::counters() const {
  Counters counters;
  for (const Metric& metric : metrics_) {
    if (metric.kind != MetricKind::Histogram) counters[metric.name] += metric.value;
  }
  return counters;
}

}  // namespace shardwire
