#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "core/fail.hpp"
#include "core/printable.hpp"
#include "core/text.hpp"
#include "shardwire/metrics.hpp"

namespace shardwire {
namespace {

void check_prometheus_name(std::string_view name, std::string_view what) {
  const auto is_digit = [](char letter) { return letter >= '0' && letter <= '9'; };
  const auto fits = [&](char letter) {
    return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') || letter == '_' ||
           is_digit(letter);
  };
  if (name.empty() || is_digit(name.front()) || name.starts_with("__") ||
      !std::ranges::all_of(name, fits)) {
    invalid("'{}' cannot name a {}: use letters, digits and '_', and start with a letter", name,
            what);
  }
}

/// One byte that is not UTF-8 would fail the whole scrape, so it is spelled out.
std::string escaped_for_prometheus(std::string_view text, bool quoted) {
  std::string escaped;
  for (const char letter : printable(text, "\n")) {
    if (letter == '\n' || letter == '\\' || (quoted && letter == '"')) escaped += '\\';
    escaped += letter == '\n' ? 'n' : letter;
  }
  return escaped;
}

std::string format_labels(const Labels& labels) {
  std::vector<std::string> pairs;
  for (const auto& [name, value] : labels) {
    check_prometheus_name(name, "label");
    if (value.empty()) continue;
    pairs.push_back(fmt::format("{}=\"{}\"", name, escaped_for_prometheus(value, true)));
  }
  return pairs.empty() ? "" : fmt::format("{{{}}}", join(pairs, ","));
}

std::string format_samples(const std::string& name, const Metric& metric) {
  const std::string labels = format_labels(metric.labels);
  if (metric.kind != MetricKind::Histogram) {
    return fmt::format("{}{} {}\n", name, labels, metric.value);
  }
  const std::string opening = labels.empty() ? "{" : labels.substr(0, labels.size() - 1) + ',';
  std::string text;
  for (const auto& [up_to, count] : metric.buckets) {
    text += fmt::format("{}_bucket{}le=\"{}\"}} {}\n", name, opening,
                        std::isinf(up_to) ? "+Inf" : fmt::format("{}", up_to), count);
  }
  return text +
         fmt::format("{0}_sum{1} {2}\n{0}_count{1} {3}\n", name, labels, metric.sum, metric.value);
}

}  // namespace

std::string prometheus_text(const Metrics& metrics) {
  constexpr std::array kTypes = {"counter", "gauge", "histogram"};
  std::map<std::string_view, std::vector<const Metric*>> families;
  for (const Metric& metric : metrics) families[metric.name].push_back(&metric);

  std::string text;
  for (const auto& [short_name, series] : families) {
    check_prometheus_name(short_name, "metric");
    const MetricKind kind = series.front()->kind;
    const std::string name =
        fmt::format("shardwire_{}{}", short_name, kind == MetricKind::Counter ? "_total" : "");
    text += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name,
                        escaped_for_prometheus(series.front()->help, false),
                        kTypes.at(static_cast<std::size_t>(kind)));
    std::set<std::string> seen;
    for (const Metric* metric : series) {
      if (metric->kind != kind) invalid("the metrics named '{}' are of two kinds", short_name);
      if (const auto [labels, added] = seen.insert(format_labels(metric->labels)); !added) {
        invalid("{}{} is given twice; give each object once, with labels of its own", name,
                *labels);
      }
      text += format_samples(name, *metric);
    }
  }
  return text;
}

}  // namespace shardwire
