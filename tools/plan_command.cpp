#include "core/fail.hpp"
#include "core/tensor.hpp"
#include "core/text.hpp"
#include "endpoint/cost_model.hpp"
#include "layout/planner.hpp"
#include "tools/commands.hpp"
#include "tools/console.hpp"
#include "tools/record.hpp"
#include "tools/signals.hpp"

namespace shardwire::tools {
namespace {

const transport::LinkModel& link_model(const std::string& name) {
  if (name == "local") return transport::kMappedLink;
  if (name == "verbs") return transport::kVerbsLink;
  if (name == "tcp") return transport::kTcpLink;
  fail(ErrorCode::Unsupported, "there is no cost model for the transport {}", name);
}

/// The copies that the reader needs from each rank of the source layout.
std::vector<std::vector<StridedCopy>> plan_copies(const Reshard& reshard) {
  const auto unit = static_cast<std::int64_t>(element_size(reshard.dtype));
  const auto shard_of = [&](const layout::MeshLayout& mesh, std::int64_t rank) {
    layout::Shard shard{layout::select(mesh.slice(rank, reshard.shape.size()), reshard.shape)};
    shard.strides = dense_strides(local_shape(shard.selection), unit);
    return shard;
  };
  const layout::Shard wanted = shard_of(reshard.to, reshard.rank);
  std::vector<layout::Shard> held(reshard.from.world_size());
  std::vector<layout::Source> sources;
  for (std::size_t rank = 0; rank < held.size(); ++rank) {
    held[rank] = shard_of(reshard.from, rank);
    sources.push_back({.shard = &held[rank], .owner = rank});
  }

  // Equal tensors still differ in their plans, since the planner spreads them over replicas.
  layout::Planner planner;
  std::vector<std::vector<StridedCopy>> copies(held.size());
  for (std::int64_t tensor = 0; tensor < reshard.tensors; ++tensor) {
    throw_if_stop_requested();
    for (auto& planned : planner.plan(reshard.shape, unit, wanted, sources)) {
      copies[planned.source].push_back(std::move(planned.copy));
    }
  }
  return copies;
}

Report estimate(const PlanCommand& command) {
  const std::vector<std::vector<StridedCopy>> copies = plan_copies(command.reshard);
  Report report;
  for (std::size_t rank = 0; rank < copies.size(); ++rank) {
    if (copies[rank].empty()) continue;
    Traffic traffic = endpoint::estimate_traffic(copies[rank], link_model(command.transport),
                                                 command.reshard.method);
    traffic.transport = command.transport;
    endpoint::accumulate(report, traffic);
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
