#include "tools/commands/plan_output.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include <fmt/core.h>

#include "core/checked.hpp"
#include "core/printable.hpp"
#include "core/text.hpp"
#include "datapath/reports.hpp"
#include "tools/cli/console.hpp"
#include "tools/cli/record.hpp"

namespace shardwire::tools {
namespace {

using job::NicLoad;
using Row = std::vector<std::string>;

std::string place_of(const NicLoad& load) {
  return fmt::format("host {} NIC {}", load.host, load.nic);
}

Row figures_of(const NicLoad& load) {
  return {format_bytes(load.traffic.useful_bytes), format_bytes(load.traffic.wire_bytes),
          std::to_string(load.traffic.operations), format_time(load.time)};
}

void add_nic_row(std::vector<Row>& rows, const NicLoad& load, std::string nics) {
  Row& row = rows.emplace_back(Row{std::string(load.side), std::move(nics)});
  for (std::string& figure : figures_of(load)) row.push_back(std::move(figure));
}

/// The busiest first, and those with the same figures in one row.
void add_brief_rows(std::vector<Row>& rows, std::vector<NicLoad> nics, std::string_view side) {
  constexpr std::size_t kMostRows = 5;
  std::erase_if(nics, [&](const NicLoad& load) { return load.side != side; });
  std::ranges::stable_sort(nics, std::greater(), &NicLoad::time);
  std::map<Row, std::size_t> counts;
  for (const NicLoad& load : nics) ++counts[figures_of(load)];

  const std::size_t end = rows.size() + kMostRows;
  std::size_t left = nics.size();
  for (const NicLoad& load : nics) {
    const std::size_t count = std::exchange(counts[figures_of(load)], 0);
    if (count == 0 || rows.size() == end) continue;
    add_nic_row(rows, load,
                place_of(load) + (count == 1 ? "" : fmt::format(" and {} alike", count - 1)));
    left -= count;
  }
  if (left > 0) rows.push_back({std::string(side), fmt::format("{} more: --show nics", left)});
}

std::string nic_table(const std::vector<NicLoad>& nics, bool in_full) {
  std::vector<Row> rows = {{"side", "NICs", "useful", "wire", "requests", "modelled"}};
  if (in_full) {
    for (const NicLoad& load : nics) add_nic_row(rows, load, place_of(load));
  } else {
    for (const char* side : {"trainer", "worker"}) add_brief_rows(rows, nics, side);
  }
  return format_table(rows, 2);
}

Record& add_nic(Record& record, const NicLoad& load) {
  return record.add("side", load.side)
      .add("host", load.host)
      .add("nic", load.nic)
      .add_traffic(load.traffic)
      .add("modelled_seconds", load.time.count());
}

struct JobSummary {
  Traffic total;
  NicLoad busiest;
  Seconds at_line_rate{};  ///< The busiest NIC's useful bytes.
  double ratio = 1;
  std::string_view limit;
};

JobSummary summarize(const std::vector<NicLoad>& nics, const job::Network& network) {
  JobSummary summary{.busiest = *std::ranges::max_element(nics, {}, &NicLoad::time)};
  for (const NicLoad& load : nics) {
    if (load.side == "worker") datapath::accumulate(summary.total, load.traffic);
  }
  const Traffic& traffic = summary.busiest.traffic;
  summary.at_line_rate = network.time_for_bytes(traffic.useful_bytes);
  if (traffic.useful_bytes > 0) summary.ratio = summary.busiest.time / summary.at_line_rate;
  const bool by_requests = summary.busiest.time > network.time_for_bytes(traffic.wire_bytes);
  summary.limit = by_requests ? "requests" : "bytes";
  return summary;
}

void print_job_records(const PlanCommand& command, const Model& model,
                       const std::vector<NicLoad>& nics, const JobSummary& summary) {
  for (const NicLoad& load : nics) {
    Record record = Record::of_type("nic");
    add_nic(record, load).print();
  }
  Record busiest;
  Record::of_type("job")
      .add("tensors", model.size())
      .add("trainer_ranks", job::world_size(command.from))
      .add("worker_ranks", job::world_size(command.to))
      .add_traffic(summary.total)
      .add("whole_bytes", total_bytes(model))
      .add("busiest", add_nic(busiest, summary.busiest))
      .add("limit", summary.limit)
      .add("modelled_seconds", summary.busiest.time.count())
      .add("line_rate_seconds", summary.at_line_rate.count())
      .add("modelled_ratio", summary.ratio)
      .print();
}

std::string describe_side(const job::Layout& layout, const job::Network& network) {
  const std::int64_t ranks = job::world_size(layout);
  return fmt::format("{} ({} on {})", job::describe(layout), counted(ranks, "rank"),
                     counted(divide_up(ranks, network.gpus_per_host), "host"));
}

}  // namespace

void print_job(const PlanCommand& command, const Model& model, const std::vector<NicLoad>& nics) {
  const job::Network& network = command.network;
  const JobSummary summary = summarize(nics, network);
  if (command.json) {
    print_job_records(command, model, nics, summary);
    return;
  }
  const Traffic& total = summary.total;
  print(fmt::format("{} ({}), from {} to {}\n", counted(model.size(), "tensor"),
                    format_bytes(total_bytes(model)), describe_side(command.from, network),
                    describe_side(command.to, network)));
  print(fmt::format("{} a host, each of {:g} Gb/s and {:g}M requests/s\n\n{}\n",
                    counted(network.nics(), "NIC"), network.bytes_per_second * 8 / 1e9,
                    network.requests_per_second / 1e6,
                    nic_table(nics, command.show == PlanView::Nics)));
  print(fmt::format("in all: {} useful, {} on the wire, in {} ({}, {})\n",
                    format_bytes(total.useful_bytes), format_bytes(total.wire_bytes),
                    counted(total.operations, "request"), total.transport, total.method));
  print(fmt::format("busiest: {} {}, limited by {}\n", summary.busiest.side,
                    place_of(summary.busiest), summary.limit));
  print(fmt::format("modelled time, not measured: {}, {:.2f}x its useful bytes at line rate\n",
                    format_time(summary.busiest.time), summary.ratio));
}

void print_tensors(const PlanCommand& command, const Model& model, const job::Sharding& workers) {
  const std::int64_t rank = command.reshard.rank;
  std::vector<Row> rows = {{"tensor", "dtype", "shape", fmt::format("rank {} reads", rank)}};
  for (const TensorSpec& tensor : model) {
    const auto held = workers.held_by(rank, workers.rule_for(tensor), tensor);
    const std::string slice = held ? to_string(*held) : "";
    if (command.json) {
      Record::of_type("tensor")
          .add("name", tensor.name)
          .add("dtype", to_string(tensor.dtype))
          .add("shape", tensor.shape)
          .add("slice", slice)
          .print();
    } else {
      rows.push_back({printable(tensor.name), std::string(to_string(tensor.dtype)),
                      format_shape(tensor.shape), held ? slice : "-"});
    }
  }
  if (!command.json) print(format_table(rows, rows.front().size()));
}

}  // namespace shardwire::tools
