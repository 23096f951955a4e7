#include "shardwire/report.hpp"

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
  std::vector<std::vector<std::string>> rows = {
      {"source", "transport", "method", "useful", "wire", "operations"}};
  const auto add_row = [&](const std::string& source, const Traffic& traffic) {
    rows.push_back({source, traffic.transport, traffic.method, format_bytes(traffic.useful_bytes),
                    format_bytes(traffic.wire_bytes), std::to_string(traffic.operations)});
  };
  for (const SourceTraffic& traffic : report.sources) add_row(traffic.source, traffic);
  add_row("total", report);
  if (report.slowest_source.empty()) return format_table(rows, 3);
  return fmt::format("{}slowest source: {}, at {}/s\n", format_table(rows, 3),
                     report.slowest_source,
                     format_bytes(static_cast<std::uint64_t>(report.slowest_bytes_per_second)));
}

}  // namespace shardwire
