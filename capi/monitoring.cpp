// Metrics and logs, for C.

#include "capi/monitoring.hpp"

#include <iterator>
#include <mutex>

#include "shardwire/log.hpp"

struct shardwire_metrics {
  mutable std::mutex mutex;
  shardwire::Metrics all;
};

namespace shardwire::capi {

static_assert(SHARDWIRE_LOG_WARNING == static_cast<int>(LogLevel::Warning));

shardwire_status add_metrics(shardwire_metrics* metrics, const char* const* labels,
                             const std::function<Metrics(const Labels&)>& read) {
  return guarded([&] {
    shardwire_metrics& list = required(metrics, "metrics");
    Labels given;
    for (const char* const* pair = labels; pair != nullptr && pair[0] != nullptr; pair += 2) {
      if (pair[1] == nullptr) invalid("the label '{}' has no value", pair[0]);
      given[pair[0]] = pair[1];
    }
    Metrics more = read(given);
    const std::lock_guard lock(list.mutex);
    std::ranges::move(more, std::back_inserter(list.all));
  });
}

// These are the header's functions, but inside a namespace GCC overlooks its SHARDWIRE_API.
#pragma GCC visibility push(default)
extern "C" {

shardwire_status shardwire_metrics_create(shardwire_metrics** metrics) {
  return guarded([&] {
    auto& result = required(metrics, "metrics");
    result = new shardwire_metrics;
  });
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
