#include <sys/wait.h>

#include <atomic>
#include <cmath>
#include <future>
#include <thread>

#include <gmock/gmock.h>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/metrics/meters.hpp"
#include "core/text.hpp"
#include "tests/support/errors.hpp"

namespace shardwire::test {
namespace {

using ::testing::HasSubstr;

TEST(Metrics, AreWrittenInPrometheusFormatWithEachNameOnce) {
  const Metric first{"sent", MetricKind::Counter, "Back\\slash,\n\"quote\".", {{"id", "a"}}, 3};
  Metric second = first;
  second.labels = {{"id", "b"}, {"empty", ""}};
  second.value = UINT64_MAX;
  const Metric level{"level", MetricKind::Gauge, "Level.", {}, 7};
  Metric wait{
      "wait_seconds", MetricKind::Histogram, "Wait.", {}, 3, 2.5, {{25e-6, 1}, {INFINITY, 3}}};
  Metric labelled_wait = wait;
  labelled_wait.labels = {{"id", "b"}};
  EXPECT_EQ(prometheus_text({first, wait, level, second, labelled_wait}),
            R"(# HELP shardwire_level Level.
# TYPE shardwire_level gauge
shardwire_level 7
# HELP shardwire_sent_total Back\\slash,\n"quote".
# TYPE shardwire_sent_total counter
shardwire_sent_total{id="a"} 3
shardwire_sent_total{id="b"} 18446744073709551615
# HELP shardwire_wait_seconds Wait.
# TYPE shardwire_wait_seconds histogram
shardwire_wait_seconds_bucket{le="2.5e-05"} 1
shardwire_wait_seconds_bucket{le="+Inf"} 3
shardwire_wait_seconds_sum 2.5
shardwire_wait_seconds_count 3
shardwire_wait_seconds_bucket{id="b",le="2.5e-05"} 1
shardwire_wait_seconds_bucket{id="b",le="+Inf"} 3
shardwire_wait_seconds_sum{id="b"} 2.5
shardwire_wait_seconds_count{id="b"} 3
)");
}

TEST(Metrics, LabelValuesAreEscapedAndAlwaysUtf8) {
  const std::map<std::string, std::string> cases = {{"a\"b\\c\nd", R"(a\"b\\c\nd)"},
                                                    {"é€😀", "é€😀"},
                                                    {"\xff", R"(\\xff)"},
                                                    {"\x1b[2J\r{a,b}", R"(\\x1b[2J\\x0d{a,b})"},
                                                    {"\xe2\x82", R"(\\xe2\\x82)"},
                                                    {"\xc0\xaf", R"(\\xc0\\xaf)"},
                                                    {"\xed\xa0\x80", R"(\\xed\\xa0\\x80)"}};
  for (const auto& [value, escaped] : cases) {
    EXPECT_THAT(prometheus_text({{"m", MetricKind::Gauge, "", {{"l", value}}}}),
                HasSubstr("\nshardwire_m{l=\"" + escaped + "\"} 0\n"));
  }
}

TEST(Metrics, WhatWouldFailAScrapeIsRefused) {
  constexpr auto kRefusal = ErrorCode::InvalidArgument;
  const Metric metric{"m", MetricKind::Gauge, "", {{"id", "a"}}};
  EXPECT_TRUE(fails_with(kRefusal, {"twice"}, [&] { prometheus_text({metric, metric}); }));
  EXPECT_TRUE(fails_with(kRefusal, {"two kinds"}, [&] { prometheus_text({metric, {"m"}}); }));
  for (const std::string name : {"", "1st", "a-b", "__name__"}) {
    EXPECT_TRUE(fails_with(kRefusal, {"label"}, [&] {
      prometheus_text({{"m", MetricKind::Gauge, "", {{name, "a"}}}});
    }));
  }
  EXPECT_TRUE(fails_with(kRefusal, {"'le'"}, [] {
    static_cast<void>(MetricList().labelled("client", format_id(1), {{"le", "1"}}));
  }));
}

TEST(Metrics, AHistogramLosesNothingAndABoundIsInItsBucket) {
  Histogram histogram;
  {
    std::vector<std::jthread> threads;
    for (const double seconds : {0.0, 0.25, 0.375, 1024.0}) {
      threads.emplace_back([&histogram, seconds] {
        for (int i = 0; i < 1000; ++i) histogram.observe(Seconds(seconds));
      });
    }
  }
  MetricList list;
  list.histogram("h", "", histogram);
  const Metric metric = std::move(list).labelled("client", format_id(10), {{"rank", "3"}}).at(0);
  EXPECT_EQ(metric.labels, (Labels{{"id", "000000000000000a"}, {"rank", "3"}, {"role", "client"}}));
  EXPECT_EQ(metric.value, 4000);
  EXPECT_EQ(metric.sum, 1'024'625);
  for (const auto& [up_to, count] : metric.buckets) {
    EXPECT_EQ(count, up_to < 0.25 ? 1000 : up_to == 0.25 ? 2000 : up_to < 1024 ? 3000 : 4000);
  }
  EXPECT_TRUE(std::isinf(metric.buckets.back().up_to));
}

TEST(LogHandlers, ReplacingOneWaitsForItAndAForkedChildDoesNot) {
  std::promise<void> entered;
  std::promise<void> may_leave;
  std::atomic<bool> left = false;
  set_log_handler([&](LogLevel, std::string_view) {
    entered.set_value();
    may_leave.get_future().wait();
    left = true;
  });
  const std::jthread logging([] { log(LogLevel::Info, "slow"); });
  entered.get_future().wait();

  const pid_t child = ::fork();
  if (child == 0) {
    ::alarm(60);
    set_log_handler(
        [](LogLevel, std::string_view message) { ::_exit(message == "child" ? 7 : 1); });
    log(LogLevel::Info, "child");
    ::_exit(1);
  }
  int status = 0;
  ::waitpid(child, &status, 0);
  EXPECT_TRUE(WIFEXITED(status) && WEXITSTATUS(status) == 7) << status;

  auto replacing = std::async(std::launch::async, [&] {
    set_log_handler({});
    return left.load();
  });
  EXPECT_EQ(replacing.wait_for(std::chrono::milliseconds(50)), std::future_status::timeout);
  may_leave.set_value();
  EXPECT_TRUE(replacing.get());
}

TEST(LogHandlers, OneThatThrowsDoesNotFailTheCallThatLogs) {
  int calls = 0;
  set_log_handler([&](LogLevel, std::string_view) { invalid("call {}", ++calls); });
  EXPECT_NO_THROW(log(LogLevel::Warning, "message"));
  set_log_handler({});
  EXPECT_EQ(calls, 1);
}

}  // namespace
}  // namespace shardwire::test
