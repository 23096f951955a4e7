/* Counters, metrics and logs. */
#pragma once

#include "shardwire/c/endpoint.h"
#include "shardwire/c/keys.h"

#ifdef __cplusplus
extern "C" {
#endif

/* An object's running totals and current levels, in the order of their names. */
typedef struct shardwire_counters {
  size_t struct_size;
  const char* const* names;
  const uint64_t* values;
  size_t count;
} shardwire_counters;

SHARDWIRE_API shardwire_status shardwire_registry_counters(const shardwire_registry* registry,
                                                           const shardwire_counters** counters);
SHARDWIRE_API shardwire_status shardwire_volume_counters(const shardwire_volume* volume,
                                                         const shardwire_counters** counters);
SHARDWIRE_API shardwire_status shardwire_client_counters(const shardwire_client* client,
                                                         const shardwire_counters** counters);
SHARDWIRE_API shardwire_status shardwire_endpoint_counters(const shardwire_endpoint* endpoint,
                                                           const shardwire_counters** counters);
SHARDWIRE_API void shardwire_counters_destroy(const shardwire_counters* counters);

/* How many of a histogram's durations were at most `up_to` seconds. The last bound is infinite. */
typedef struct shardwire_bucket {
  double up_to;
  uint64_t count;
} shardwire_bucket;

/* One metric with one set of labels. */
typedef struct shardwire_series {
  size_t struct_size;
  const char* name;
  const char* kind; /* "counter", "gauge" or "histogram". */
  const char* help;
  const char* const* labels; /* Names and values in turn, and then NULL. */
  uint64_t value;
  double sum;
  const shardwire_bucket* buckets;
  size_t bucket_count;
} shardwire_series;

/* The series of a shardwire_metrics, as a copy that may outlive it. */
typedef struct shardwire_series_list {
  size_t struct_size;
  const shardwire_series* const* series;
  size_t count;
} shardwire_series_list;

/* The metrics of any number of objects, for one scrape. */
typedef struct shardwire_metrics shardwire_metrics;

/* An empty collection, for calls such as shardwire_client_metrics to add to. */
SHARDWIRE_API shardwire_status shardwire_metrics_create(shardwire_metrics** metrics);
/* These add an object's metrics as they are now. `labels` is NULL, or names and values in turn and
 * then NULL. */
SHARDWIRE_API shardwire_status shardwire_registry_metrics(const shardwire_registry* registry,
                                                          const char* const* labels,
                                                          shardwire_metrics* metrics);
SHARDWIRE_API shardwire_status shardwire_volume_metrics(const shardwire_volume* volume,
                                                        const char* const* labels,
                                                        shardwire_metrics* metrics);
SHARDWIRE_API shardwire_status shardwire_client_metrics(const shardwire_client* client,
                                                        const char* const* labels,
                                                        shardwire_metrics* metrics);
SHARDWIRE_API shardwire_status shardwire_endpoint_metrics(const shardwire_endpoint* endpoint,
                                                          const char* const* labels,
                                                          shardwire_metrics* metrics);
/* All that has been added so far, as structs. The caller destroys `list`. */
SHARDWIRE_API shardwire_status shardwire_metrics_series(const shardwire_metrics* metrics,
                                                        const shardwire_series_list** list);
SHARDWIRE_API void shardwire_series_list_destroy(const shardwire_series_list* list);
/* In Prometheus's text format. */
SHARDWIRE_API shardwire_status shardwire_prometheus_text(const shardwire_metrics* metrics,
                                                         shardwire_bytes** text);
SHARDWIRE_API void shardwire_metrics_destroy(shardwire_metrics* metrics);

/* There is no level for errors, since calls return those. */
typedef enum shardwire_log_level {
  SHARDWIRE_LOG_DEBUG = 0,
  SHARDWIRE_LOG_INFO = 1,
  SHARDWIRE_LOG_WARNING = 2
} shardwire_log_level;

/* The message is valid until the handler returns. */
typedef void (*shardwire_log_handler)(void* context, shardwire_log_level level,
                                      const char* message);
/* NULL removes the handler. Once this returns, the context before it may be freed. */
SHARDWIRE_API shardwire_status shardwire_set_log_handler(shardwire_log_handler handler,
                                                         void* context);

#ifdef __cplusplus
}
#endif
