#include "tools/bench/output.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include <fmt/core.h>

#include "core/parsing.hpp"
#include "core/text.hpp"
#include "tools/cli/console.hpp"

namespace shardwire::tools::bench {
namespace {

using Cells = std::vector<std::vector<std::string>>;

constexpr int kRateBarWidth = 20;
constexpr std::string_view kCacheNote = "fits in the cache, so memory does not set its pace";

double median_rate(const Result& result) {
  return result.gb_per_s(median(result.transfer_times));
}

/// With no name and no number if there is none.
Ceiling best_ceiling(const Result& result) {
  return result.ceilings.empty() ? Ceiling{"", std::numeric_limits<double>::quiet_NaN()}
                                 : result.ceilings.front();
}

std::string format_rate(double rate) {
  if (std::isnan(rate)) return "-";
  return rate < 1000 ? fmt::format("{:#.3g}", rate) : fmt::format("{:.0f}", rate);
}

std::string format_ratio(const Result& result) {
  if (result.ceilings.empty()) return "-";
  return fmt::format("{:.2f}x", median_rate(result) / result.ceilings.front().gb_per_s);
}

double largest_rate(const std::vector<Result>& results) {
  double largest = std::numeric_limits<double>::min();
  for (const Result& result : results) {
    largest = std::fmax(std::max(largest, median_rate(result)), best_ceiling(result).gb_per_s);
  }
  return largest;
}

/// Solid up to `solid`, shaded from there up to `shaded`, and blank up to `full`.
std::string rate_bar(double solid, double shaded, double full) {
  std::string bar;
  for (int cell = 0; cell < kRateBarWidth; ++cell) {
    const double middle = (cell + 0.5) * full / kRateBarWidth;
    bar += middle < solid ? "█" : middle < shaded ? "░" : " ";
  }
  return bar;
}

/// The table, with a further column of text that may be wider in bytes than on the screen.
std::string with_last_column(const Cells& cells, std::size_t text_columns,
                             const std::vector<std::string>& last) {
  const std::string table = format_table(cells, text_columns);
  const std::vector<std::string_view> lines = split(table, "\n");
  const std::size_t width = std::ranges::max(lines, {}, &std::string_view::size).size();
  std::string text;
  for (std::size_t i = 0; i < last.size(); ++i) {
    text += fmt::format("{}\n", trim(fmt::format("{:<{}}  {}", lines[i], width, last[i])));
  }
  return text;
}

std::string describe_one(const Result& result) {
  const std::vector<Seconds>& times = result.transfer_times;
  const double full = largest_rate({result});
  Cells rates = {{"shardwire", format_rate(median_rate(result)) + " GB/s"}};
  std::vector<std::string> bars = {rate_bar(median_rate(result), 0, full)};
  for (const Ceiling& ceiling : result.ceilings) {
    rates.push_back({ceiling.name, format_rate(ceiling.gb_per_s) + " GB/s"});
    bars.push_back(rate_bar(0, ceiling.gb_per_s, full));
  }

  Cells facts = {{"bandwidth",
                  fmt::format("{} GB/s (median of {}; {} to {})", format_rate(median_rate(result)),
                              times.size(), format_rate(result.gb_per_s(std::ranges::max(times))),
                              format_rate(result.gb_per_s(std::ranges::min(times))))},
                 {"of ceiling", format_ratio(result)},
                 {"register", format_time(result.register_time)},
                 {"first plan", format_time(result.plan_time)},
                 {"transfer", fmt::format("p50 {}, p99 {}, first {}", format_time(median(times)),
                                          format_time(percentile(times, 99)),
                                          format_time(result.first_transfer_time))},
                 {"whole pull", format_time(median(result.pull_times))},
                 {"staging", format_bytes(result.traffic.staging_bytes)},
                 {"verified", "every byte of every pull"}};
  if (result.readers > 1) facts.push_back({"readers", std::to_string(result.readers)});
  if (result.fits_in_cache) facts.push_back({"note", fmt::format("the case {}", kCacheNote)});
  return fmt::format("{}\n\n{}\n{}\n{}", to_string(result.measured.reshard),
                     explain(result.traffic), with_last_column(rates, 1, bars),
                     format_table(facts, 2));
}

std::string describe_many(const std::vector<Result>& results) {
  const double full = largest_rate(results);
  Cells cells = {
      {"case", "by", "useful", "register", "plan", "p50", "p99", "GB/s", "ceiling", "ratio"}};
  std::vector<std::string> bars = {"█ shardwire  ░ ceiling"};
  for (const Result& result : results) {
    const Ceiling ceiling = best_ceiling(result);
    cells.push_back({result.measured.name + (result.fits_in_cache ? " *" : ""),
                     result.traffic.transport + ' ' + result.traffic.method,
                     format_bytes(result.traffic.useful_bytes), format_time(result.register_time),
                     format_time(result.plan_time), format_time(median(result.transfer_times)),
                     format_time(percentile(result.transfer_times, 99)),
                     format_rate(median_rate(result)), format_rate(ceiling.gb_per_s),
                     format_ratio(result)});
    bars.push_back(rate_bar(median_rate(result), ceiling.gb_per_s, full) + ' ' + ceiling.name);
  }
  std::string text = with_last_column(cells, 2, bars);
  text += fmt::format("\n{}. Every byte of every pull was verified.\n",
                      counted(results.front().readers, "reader"));
  if (std::ranges::any_of(results, &Result::fits_in_cache)) {
    text += fmt::format("* This case {}.\n", kCacheNote);
  }
  return text;
}

}  // namespace

Record to_record(const Result& result, SourceMemory memory) {
  const Reshard& reshard = result.measured.reshard;
  const Ceiling ceiling = best_ceiling(result);
  Record baselines;
  for (const Ceiling& baseline : result.ceilings) baselines.add(baseline.name, baseline.gb_per_s);
  return Record()
      .add("case", result.measured.name)
      .add_traffic(result.traffic)
      .add("gb_per_s", median_rate(result))
      .add("verified", true)
      .add("iterations", result.measured.iterations)
      .add("whole_bytes", whole_bytes(reshard))
      .add("register_seconds", result.register_time.count())
      .add("plan_seconds", result.plan_time.count())
      .add("first_transfer_seconds", result.first_transfer_time.count())
      .add("transfer_seconds", median(result.transfer_times).count())
      .add("transfer_p99_seconds", percentile(result.transfer_times, 99).count())
      .add("pull_seconds", median(result.pull_times).count())
      .add("ceiling", ceiling.name)
      .add("ceiling_gb_per_s", ceiling.gb_per_s)
      .add("ceiling_ratio", median_rate(result) / ceiling.gb_per_s)
      .add("ceilings", baselines)
      .add("fits_in_cache", result.fits_in_cache)
      .add("readers", result.readers)
      .add("memory", to_string(memory))
      .add("shape", reshard.shape)
      .add("dtype", to_string(reshard.dtype))
      .add("tensors", reshard.tensors)
      .add("from", to_string(reshard.from))
      .add("to", to_string(reshard.to));
}

std::string describe(const std::vector<Result>& results) {
  return results.size() == 1 ? describe_one(results.front()) : describe_many(results);
}

}  // namespace shardwire::tools::bench
