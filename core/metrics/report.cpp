#include "shardwire/report.hpp"

#include <utility>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace shardwire {

std::string_view to_string(Method method) {
  switch (method) {
    case Method::Direct:
      return "direct";
    case Method::Span:
      return "span";
    case Method::Pack:
      return "pack";
    case Method::Auto:
      break;
  }
  return "auto";
}

Method parse_method(std::string_view name) {
  for (const Method method : {Method::Auto, Method::Direct, Method::Span, Method::Pack}) {
    if (lowercase(trim(name)) == to_string(method)) return method;
  }
  invalid("unknown method '{}'; use auto, direct, span or pack", name);
}

std::string explain(const Report& report) {
  constexpr std::ptrdiff_t kNameColumns = 3;
  const bool has_nics = !report.nics.empty();
  std::vector<std::vector<std::string>> rows;
  const auto add_row = [&](std::vector<std::string> row, std::string nics, std::string peer_nics) {
    if (has_nics) row.insert(row.begin() + kNameColumns, {std::move(nics), std::move(peer_nics)});
    rows.push_back(std::move(row));
  };
  const auto add_traffic = [&](const std::string& source, const Traffic& traffic) {
    add_row({source, traffic.transport, traffic.method, format_bytes(traffic.useful_bytes),
             format_bytes(traffic.wire_bytes), std::to_string(traffic.operations)},
            traffic.nics, traffic.peer_nics);
  };
  add_row({"source", "transport", "method", "useful", "wire", "operations"}, "nics", "peer_nics");
  for (const SourceTraffic& traffic : report.sources) add_traffic(traffic.source, traffic);
  add_traffic("total", report);
  std::string table = format_table(rows, kNameColumns + (has_nics ? 2 : 0));
  if (report.slowest_source.empty()) return table;
  return fmt::format("{}slowest source: {}, at {}/s\n", table, report.slowest_source,
                     format_bytes(static_cast<std::uint64_t>(report.slowest_bytes_per_second)));
}

}  // namespace shardwire
