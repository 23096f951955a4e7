#pragma once

#include <array>
#include <atomic>
#include <string>

#include "core/metrics/meters.hpp"
#include "datapath/transports.hpp"
#include "shardwire/report.hpp"

namespace shardwire::datapath {

/// A kind of call that moves bytes, and the sum of its reports.
class TrafficMeter {
 public:
  CallMeter calls;

  void add(const Report& report) noexcept;
  void read_out(const std::string& call, MetricList& list) const;

 private:
  struct Totals {
    std::atomic<std::uint64_t> useful_bytes = 0;
    std::atomic<std::uint64_t> wire_bytes = 0;
    std::atomic<std::uint64_t> operations = 0;
  };

  Histogram transfer_time_;
  std::array<Totals, std::tuple_size_v<decltype(kTransports)>> by_transport_;
};

}  // namespace shardwire::datapath
