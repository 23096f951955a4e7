#include "core/fail.hpp"
#include "core/text.hpp"
#include "datapath/cost_model.hpp"
#include "datapath/reports.hpp"
#include "datapath/transports.hpp"
#include "tools/cli/console.hpp"
#include "tools/cli/record.hpp"
#include "tools/commands/commands.hpp"

namespace shardwire::tools {
namespace {

/// The copies that the reader needs from each rank of the source layout.
std::vector<std::vector<datapath::RepeatedCopy>> plan_copies(const Reshard& reshard) {
  std::vector<std::vector<datapath::RepeatedCopy>> copies(reshard.from.world_size());
  for_each_copy(reshard, [&](std::size_t, std::size_t volume, const StridedCopy& copy) {
    copies[volume].push_back({copy});
  });
  return copies;
}

Report estimate(const PlanCommand& command) {
  const std::vector<std::vector<datapath::RepeatedCopy>> copies = plan_copies(command.reshard);
  Report report;
  for (std::size_t rank = 0; rank < copies.size(); ++rank) {
    if (copies[rank].empty()) continue;
    Traffic traffic = datapath::estimate_traffic(
        copies[rank], *datapath::transport_named(command.transport).model, command.reshard.method);
    traffic.transport = command.transport;
    datapath::accumulate(report, traffic);
    report.sources.push_back({traffic, fmt::format("rank {}", rank)});
  }
  if (report.sources.empty()) report.transport = report.method = "none";
  return report;
}

}  // namespace

void execute(const PlanCommand& command) {
  const std::int64_t whole = whole_bytes(command.reshard);
  const Report report = estimate(command);
  if (command.json) {
    Record().add_traffic(report).add("whole_bytes", whole).print();
  } else {
    print(fmt::format("{}\n\n{}\nstaging: {}\n", to_string(command.reshard), explain(report),
                      format_bytes(report.staging_bytes)));
  }
}

}  // namespace shardwire::tools
