#include <array>
#include <atomic>
#include <cmath>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <thread>

#include <gmock/gmock.h>

#include "core/log.hpp"
#include "tests/capi/fixture.hpp"

namespace shardwire::test {
namespace {

using ::testing::HasSubstr;

using CountersFromC = FromC;

TEST_F(CountersFromC, AreThoseOfTheSeries) {
  shardwire_bytes* value = nullptr;
  ASSERT_TRUE(ok(shardwire_put_bytes(volume, "k", "abc", 3, nullptr)));
  ASSERT_TRUE(ok(shardwire_get_bytes(client, "k", nullptr, &value)));
  EXPECT_EQ(take_bytes(value), "abc");
  const shardwire_counters* counters = nullptr;
  ASSERT_TRUE(ok(shardwire_client_counters(client, &counters)));
  std::map<std::string, std::uint64_t> counted;
  for (std::size_t i = 0; i < counters->count; ++i) {
    counted[counters->names[i]] = counters->values[i];
  }
  shardwire_counters_destroy(counters);
  EXPECT_EQ(counted["plans_built"], 1);

  shardwire_metrics* metrics = nullptr;
  const shardwire_series_list* list = nullptr;
  const std::array<const char*, 3> labels = {"id", ""};
  ASSERT_TRUE(ok(shardwire_metrics_create(&metrics)));
  ASSERT_TRUE(ok(shardwire_client_metrics(client, labels.data(), metrics)));
  ASSERT_TRUE(ok(shardwire_metrics_series(metrics, &list)));
  shardwire_metrics_destroy(metrics);
  std::map<std::string, const shardwire_series*> named;
  for (const auto* series : std::span(list->series, list->count)) named[series->name] = series;
  const shardwire_series& plans = *named.at("plans_built");
  EXPECT_STREQ(plans.kind, "counter");
  EXPECT_EQ(plans.value, 1);
  EXPECT_STREQ(plans.labels[0], "role");
  EXPECT_STREQ(plans.labels[1], "client");
  EXPECT_EQ(plans.labels[2], nullptr);
  const shardwire_series& waits = *named.at("lease_wait_seconds");
  EXPECT_STREQ(waits.kind, "histogram");
  EXPECT_TRUE(std::isinf(waits.buckets[waits.bucket_count - 1].up_to));
  EXPECT_EQ(waits.buckets[waits.bucket_count - 1].count, waits.value);
  shardwire_series_list_destroy(list);

  ASSERT_TRUE(ok(shardwire_volume_counters(volume, &counters)));
  EXPECT_GT(counters->count, 0);
  shardwire_counters_destroy(counters);
  ASSERT_TRUE(ok(shardwire_registry_counters(registry, &counters)));
  EXPECT_GT(counters->count, 0);
  shardwire_counters_destroy(counters);
  EXPECT_TRUE(refused(shardwire_endpoint_counters(nullptr, &counters), "endpoint"));
}

TEST(MetricsFromC, SeveralObjectsMakeOneText) {
  shardwire_registry* registry = nullptr;
  shardwire_volume* volume = nullptr;
  shardwire_client* client = nullptr;
  shardwire_endpoint* endpoint = nullptr;
  shardwire_metrics* metrics = nullptr;
  ASSERT_EQ(shardwire_registry_create(nullptr, &registry), SHARDWIRE_OK);
  const char* address = shardwire_registry_address(registry);
  ASSERT_EQ(shardwire_volume_create(address, nullptr, &volume), SHARDWIRE_OK);
  ASSERT_EQ(shardwire_client_create(address, nullptr, &client), SHARDWIRE_OK);
  ASSERT_EQ(shardwire_endpoint_create(nullptr, &endpoint), SHARDWIRE_OK);
  ASSERT_EQ(shardwire_metrics_create(&metrics), SHARDWIRE_OK);
  EXPECT_EQ(shardwire_put_bytes(volume, "k", "v", 1, nullptr), SHARDWIRE_OK);

  const std::array<const char*, 5> labels = {"id", "", "rank", "3"};
  EXPECT_EQ(shardwire_registry_metrics(registry, labels.data(), metrics), SHARDWIRE_OK);
  EXPECT_EQ(shardwire_volume_metrics(volume, labels.data(), metrics), SHARDWIRE_OK);
  EXPECT_EQ(shardwire_client_metrics(client, nullptr, metrics), SHARDWIRE_OK);
  EXPECT_EQ(shardwire_endpoint_metrics(endpoint, nullptr, metrics), SHARDWIRE_OK);
  EXPECT_EQ(shardwire_client_metrics(client, &labels[3], metrics), SHARDWIRE_INVALID_ARGUMENT);
  EXPECT_EQ(shardwire_client_metrics(nullptr, nullptr, metrics), SHARDWIRE_INVALID_ARGUMENT);
  shardwire_bytes* bytes = nullptr;
  ASSERT_EQ(shardwire_prometheus_text(metrics, &bytes), SHARDWIRE_OK);
  const std::string text = shardwire_bytes_data(bytes);
  EXPECT_THAT(text, HasSubstr(R"(shardwire_sessions{rank="3",role="registry"} 2)"));
  EXPECT_THAT(text, HasSubstr(R"(_seconds_count{call="put",rank="3",role="volume"} 1)"));
  EXPECT_THAT(text, HasSubstr(R"(role="client")"));
  EXPECT_THAT(text, HasSubstr(R"(role="endpoint")"));

  shardwire_bytes_destroy(bytes);
  shardwire_metrics_destroy(metrics);
  shardwire_endpoint_destroy(endpoint);
  shardwire_client_destroy(client);
  shardwire_volume_destroy(volume);
  shardwire_registry_destroy(registry);
}

TEST(LogsFromC, TheHandlerMayDestroyTheObjectThatLogsAndRemoveItself) {
  struct Objects {
    shardwire_client* client = nullptr;
    shardwire_volume* volume = nullptr;
    std::atomic<bool> destroyed = false;
  } objects;
  shardwire_registry* registry = nullptr;
  ASSERT_EQ(shardwire_registry_create(nullptr, &registry), SHARDWIRE_OK);
  const char* address = shardwire_registry_address(registry);
  ASSERT_EQ(shardwire_volume_create(address, nullptr, &objects.volume), SHARDWIRE_OK);
  ASSERT_EQ(shardwire_client_create(address, nullptr, &objects.client), SHARDWIRE_OK);
  const auto handler = [](void* context, shardwire_log_level level, const char*) {
    if (level != SHARDWIRE_LOG_WARNING) return;
    Objects& own = *static_cast<Objects*>(context);
    shardwire_client_destroy(own.client);
    shardwire_volume_destroy(own.volume);
    shardwire_set_log_handler(nullptr, nullptr);
    own.destroyed = true;
  };
  const auto threads = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {});
  };
  const auto before = threads();
  ASSERT_EQ(shardwire_set_log_handler(handler, &objects), SHARDWIRE_OK);
  shardwire_registry_destroy(registry);
  // The registry has one thread, and each of the others at least three.
  while (!objects.destroyed || threads() > before - 7) std::this_thread::yield();
}

TEST(LogsFromC, ReachTheHandlerUntilItIsRemoved) {
  std::string heard;
  const auto handler = [](void* context, shardwire_log_level level, const char* message) {
    static_cast<std::string*>(context)
        ->append(level == SHARDWIRE_LOG_WARNING ? "!" : "")
        .append(message);
  };
  ASSERT_EQ(shardwire_set_log_handler(handler, &heard), SHARDWIRE_OK);
  log(LogLevel::Debug, std::string_view("one and no more").substr(0, 3));
  log(LogLevel::Warning, "two");
  ASSERT_EQ(shardwire_set_log_handler(nullptr, nullptr), SHARDWIRE_OK);
  log(LogLevel::Warning, "three");
  EXPECT_EQ(heard, "one!two");
}

}  // namespace
}  // namespace shardwire::test
