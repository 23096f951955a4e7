#include "datapath/traffic_meter.hpp"

#include <algorithm>

namespace shardwire::datapath {

void TrafficMeter::add(const Report& report) noexcept {
  transfer_time_.observe(report.transfer_seconds);
  for (const SourceTraffic& traffic : report.sources) {
    const auto known = std::ranges::find(all_transports(), traffic.transport, &TransportKind::name);
    if (known == all_transports().end()) continue;
    Totals& totals = by_transport_[known - all_transports().begin()];
    totals.useful_bytes += traffic.useful_bytes;
    totals.wire_bytes += traffic.wire_bytes;
    totals.operations += traffic.operations;
  }
}

void TrafficMeter::add(std::string_view transport, std::uint64_t bytes, Seconds time) noexcept {
  transfer_time_.observe(time);
  const auto known = std::ranges::find(all_transports(), transport, &TransportKind::name);
  if (known == all_transports().end()) return;
  Totals& totals = by_transport_[known - all_transports().begin()];
  totals.useful_bytes += bytes;
  totals.wire_bytes += bytes;
  ++totals.operations;
}

void TrafficMeter::read_out(const std::string& call, MetricList& list) const {
  list.calls(call, calls);
  list.histogram("transfer_seconds", "From a call's first byte until all were in place.",
                 transfer_time_, {{"call", call}});
  for (std::size_t i = 0; i < by_transport_.size(); ++i) {
    const Totals& totals = by_transport_[i];
    const Labels labels = {{"call", call}, {"transport", std::string(all_transports()[i].name)}};
    list.counter("useful_bytes", "Bytes asked for by the calls that succeeded.",
                 totals.useful_bytes, labels);
    list.counter("wire_bytes", "Tensor data moved by the calls that succeeded.", totals.wire_bytes,
                 labels);
    list.counter("operations", "Their work requests, TCP requests or memory copies.",
                 totals.operations, labels);
  }
}

}  // namespace shardwire::datapath
