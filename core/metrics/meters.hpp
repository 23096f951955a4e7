// Recording takes no lock and allocates nothing. A MetricList reads the meters out.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>

#include "core/concurrency/deadline.hpp"
#include "core/hold.hpp"
#include "shardwire/error.hpp"
#include "shardwire/metrics.hpp"

namespace shardwire {

class Histogram {
 public:
  void observe(Seconds time) noexcept;

 private:
  friend class MetricList;
  static constexpr std::array kBounds = {10e-6, 25e-6, 50e-6, 100e-6, 250e-6, 500e-6, 1e-3, 2.5e-3,
                                         5e-3,  10e-3, 25e-3, 50e-3,  0.1,    0.25,   0.5,  1.0,
                                         2.5,   5.0,   10.0,  25.0,   50.0,   100.0,  250.0};

  std::array<std::atomic<std::uint64_t>, kBounds.size() + 1> counts_{};
  std::atomic<double> sum_ = 0;
};

/// Observes its own lifetime.
inline Hold timing(Histogram& histogram) {
  return on_release(
      [&histogram, start = Clock::now()] { histogram.observe(Clock::now() - start); });
}

/// Times the calls of one kind that succeed, and counts the others by their error code.
class CallMeter {
 public:
  template <class Call>
  auto measure(const Call& call) {
    const auto start = Clock::now();
    try {
      if constexpr (std::is_void_v<decltype(call())>) {
        call();
        time_.observe(Clock::now() - start);
      } else {
        auto result = call();
        time_.observe(Clock::now() - start);
        return result;
      }
    } catch (...) {
      count_failure();
      throw;
    }
  }
  /// For a call that begins in one function and ends in another.
  void count_success(Seconds time) noexcept { time_.observe(time); }
  void count_failure(ErrorCode code) noexcept { ++failures_[static_cast<int>(code) - 1]; }

 private:
  friend class MetricList;
  void count_failure();

  Histogram time_;
  std::array<std::atomic<std::uint64_t>, static_cast<int>(ErrorCode::VerifyFailed)> failures_{};
};

/// The metrics of one object, as its parts add them.
class MetricList {
 public:
  void counter(std::string name, std::string help, std::uint64_t value, Labels labels = {});
  void gauge(std::string name, std::string help, std::uint64_t value);
  void histogram(std::string name, std::string help, const Histogram& histogram,
                 Labels labels = {});
  void calls(const std::string& call, const CallMeter& meter);

  /// With the labels that tell one object's from another's. `more` are the user's.
  [[nodiscard]] Metrics labelled(std::string_view role, const std::string& id,
                                 const Labels& more) &&;
  /// The counters and gauges, each summed over its labels.
  [[nodiscard]] Counters counters() const;

 private:
  Metrics metrics_;
};

}  // namespace shardwire
