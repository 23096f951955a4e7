#include "datapath/reports.hpp"

#include <algorithm>
#include <ranges>
#include <string>
#include <string_view>

namespace shardwire::datapath {

namespace {

void add_names(std::string& names, std::string_view more) {
  if (names == "none" && !more.empty()) names.clear();
  while (!more.empty()) {
    const std::string_view name = more.substr(0, more.find('+'));
    more.remove_prefix(std::min(more.size(), name.size() + 1));
    const auto is_name = [&](const auto& known) { return std::ranges::equal(known, name); };
    if (names.empty()) {
      names = name;
    } else if (name != "none" && std::ranges::none_of(std::views::split(names, '+'), is_name)) {
      names.append("+").append(name);
    }
  }
}

}  // namespace

Report empty_report() {
  return {{.transport = "none", .method = "none"}};
}

void add_nics(Traffic& total, std::string_view nics, std::string_view peer_nics) {
  add_names(total.nics, nics);
  add_names(total.peer_nics, peer_nics);
}

void accumulate(Traffic& total, const Traffic& part) {
  add_names(total.transport, part.transport);
  add_names(total.method, part.method);
  add_nics(total, part.nics, part.peer_nics);
  total.useful_bytes += part.useful_bytes;
  total.wire_bytes += part.wire_bytes;
  total.operations += part.operations;
  total.staging_bytes += part.staging_bytes;
}

void add_source(Report& report, const SourceTraffic& source) {
  accumulate(report, source);
  report.sources.push_back(source);
}

void name_slowest_source(Report& report) {
  const auto slowest = std::ranges::max_element(report.sources, {}, &SourceTraffic::seconds);
  if (slowest == report.sources.end() || slowest->seconds <= Seconds{}) return;
  std::uint64_t bytes = 0;
  for (const SourceTraffic& traffic : report.sources) {
    if (traffic.source == slowest->source) bytes += traffic.wire_bytes;
  }
  report.slowest_source = slowest->source;
  report.slowest_bytes_per_second = static_cast<double>(bytes) / slowest->seconds.count();
}

}  // namespace shardwire::datapath
