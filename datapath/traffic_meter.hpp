#pragma once

#include <atomic>
#include <string>
#include <vector>

#include "core/metrics/meters.hpp"
#include "datapath/transports.hpp"
#include "shardwire/report.hpp"

namespace shardwire::datapath {

/// A kind of call that moves bytes, and the sum of its reports.
class TrafficMeter {
 public:
  CallMeter calls;

  void add(const Report& report) noexcept;
  /// The same for traffic over one transport, with no report to allocate.
  void add(std::string_view transport, std::uint64_t bytes, Seconds time) noexcept;
  void read_out(const std::string& call, MetricList& list) const;

 private:
  struct Totals {
    std::atomic<std::uint64_t> useful_bytes = 0;
    std::atomic<std::uint64_t> wire_bytes = 0;
    std::atomic<std::uint64_t> operations = 0;
  };

  Histogram transfer_time_;
  std::vector<Totals> by_transport_ = std::vector<Totals>(all_transports().size());
};

}  // namespace shardwire::datapath
