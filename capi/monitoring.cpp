// Counters, metrics and logs, for C.

#include <array>
#include <iterator>
#include <mutex>

#include "capi/boundary.hpp"
#include "capi/handles.hpp"
#include "capi/results.hpp"
#include "shardwire/log.hpp"

struct shardwire_metrics {
  mutable std::mutex mutex;
  shardwire::Metrics all;
};

namespace shardwire::capi {
namespace {

static_assert(SHARDWIRE_LOG_WARNING == static_cast<int>(LogLevel::Warning));

shardwire_counters counters_to_c(const Counters& counters, Arena& arena) {
  std::vector<const char*> names;
  std::vector<std::uint64_t> values;
  for (const auto& [name, value] : counters) {
    names.push_back(name.c_str());
    values.push_back(value);
  }
  return {.names = arena.keep(std::move(names)).data(),
          .values = arena.keep(std::move(values)).data(),
          .count = counters.size()};
}

shardwire_series metric_to_c(const Metric& metric, Arena& arena) {
  constexpr std::array kKinds = {"counter", "gauge", "histogram"};
  std::vector<const char*> labels;
  for (const auto& [name, value] : metric.labels) {
    labels.push_back(name.c_str());
    labels.push_back(value.c_str());
  }
  labels.push_back(nullptr);
  std::vector<shardwire_bucket> buckets;
  buckets.reserve(metric.buckets.size());
  for (const auto& [up_to, count] : metric.buckets) buckets.push_back({up_to, count});
  return {.name = metric.name.c_str(),
          .kind = kKinds.at(static_cast<int>(metric.kind)),
          .help = metric.help.c_str(),
          .labels = arena.keep(std::move(labels)).data(),
          .value = metric.value,
          .sum = metric.sum,
          .buckets = arena.keep(std::move(buckets)).data(),
          .bucket_count = metric.buckets.size()};
}

shardwire_series_list metrics_to_c(const Metrics& metrics, Arena& arena) {
  return {.series = arena.list(metrics, metric_to_c), .count = metrics.size()};
}

template <class Owner>
shardwire_status read_counters(const Owner* owner, std::string_view name,
                               const shardwire_counters** counters) {
  return guarded([&] {
    auto& result = required(counters, "counters");
    result = hand_over(required(owner, name).object.counters(), counters_to_c);
  });
}

template <class Owner>
shardwire_status add_metrics(const Owner* owner, std::string_view name, const char* const* labels,
                             shardwire_metrics* metrics) {
  return guarded([&] {
    shardwire_metrics& list = required(metrics, "metrics");
    Metrics more = required(owner, name).object.metrics(pairs_of(labels, "label"));
    const std::lock_guard lock(list.mutex);
    std::ranges::move(more, std::back_inserter(list.all));
  });
}

}  // namespace

// These are the header's functions, but inside a namespace GCC overlooks its SHARDWIRE_API.
#pragma GCC visibility push(default)
extern "C" {

shardwire_status shardwire_registry_counters(const shardwire_registry* registry,
                                             const shardwire_counters** counters) {
  return read_counters(registry, "registry", counters);
}

shardwire_status shardwire_volume_counters(const shardwire_volume* volume,
                                           const shardwire_counters** counters) {
  return read_counters(volume, "volume", counters);
}

shardwire_status shardwire_client_counters(const shardwire_client* client,
                                           const shardwire_counters** counters) {
  return read_counters(client, "client", counters);
}

shardwire_status shardwire_endpoint_counters(const shardwire_endpoint* endpoint,
                                             const shardwire_counters** counters) {
  return read_counters(endpoint, "endpoint", counters);
}

void shardwire_counters_destroy(const shardwire_counters* counters) {
  take_back(counters);
}

shardwire_status shardwire_metrics_create(shardwire_metrics** metrics) {
  return guarded([&] {
    auto& result = required(metrics, "metrics");
    result = new shardwire_metrics;
  });
}

shardwire_status shardwire_registry_metrics(const shardwire_registry* registry,
                                            const char* const* labels, shardwire_metrics* metrics) {
  return add_metrics(registry, "registry", labels, metrics);
}

shardwire_status shardwire_volume_metrics(const shardwire_volume* volume, const char* const* labels,
                                          shardwire_metrics* metrics) {
  return add_metrics(volume, "volume", labels, metrics);
}

shardwire_status shardwire_client_metrics(const shardwire_client* client, const char* const* labels,
                                          shardwire_metrics* metrics) {
  return add_metrics(client, "client", labels, metrics);
}

shardwire_status shardwire_endpoint_metrics(const shardwire_endpoint* endpoint,
                                            const char* const* labels, shardwire_metrics* metrics) {
  return add_metrics(endpoint, "endpoint", labels, metrics);
}

shardwire_status shardwire_metrics_series(const shardwire_metrics* metrics,
                                          const shardwire_series_list** list) {
  return guarded([&] {
    auto& result = required(list, "list");
    const std::lock_guard lock(required(metrics, "metrics").mutex);
    result = hand_over(metrics->all, metrics_to_c);
  });
}

void shardwire_series_list_destroy(const shardwire_series_list* list) {
  take_back(list);
}

shardwire_status shardwire_prometheus_text(const shardwire_metrics* metrics,
                                           shardwire_bytes** text) {
  return guarded([&] {
    auto& result = required(text, "text");
    const std::lock_guard lock(required(metrics, "metrics").mutex);
    result = new shardwire_bytes{prometheus_text(metrics->all)};
  });
}

void shardwire_metrics_destroy(shardwire_metrics* metrics) {
  delete metrics;
}

shardwire_status shardwire_set_log_handler(shardwire_log_handler handler, void* context) {
  return guarded([&] {
    const LogHandler forward = [handler, context](LogLevel level, std::string_view message) {
      handler(context, static_cast<shardwire_log_level>(level), std::string(message).c_str());
    };
    set_log_handler(handler != nullptr ? forward : nullptr);
  });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace shardwire::capi
