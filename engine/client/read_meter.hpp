#pragma once

#include <string>

#include "datapath/traffic_meter.hpp"

namespace shardwire::engine {

/// A client's gets, or its pulls.
struct ReadMeter {
  datapath::TrafficMeter traffic;
  Histogram plan_time;

  void add(const Report& report) noexcept {
    plan_time.observe(report.plan_seconds);
    traffic.add(report);
  }

  void read_out(const std::string& call, MetricList& list) const {
    traffic.read_out(call, list);
    list.histogram("plan_seconds", "From a call's start to its first byte, waits included.",
                   plan_time, {{"call", call}});
  }
};

}  // namespace shardwire::engine
