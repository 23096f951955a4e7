#include "tools/commands/plan_command.hpp"

#include <utility>
#include <variant>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "datapath/reports.hpp"
#include "tools/cli/console.hpp"
#include "tools/cli/record.hpp"
#include "tools/commands/plan_output.hpp"
#include "tools/job/job_plan.hpp"
#include "tools/job/model_source.hpp"
#include "tools/job/tensor_role.hpp"

namespace shardwire::tools {
namespace {

void plan_shape(const PlanCommand& command) {
  const Reshard reshard = command.equal_tensors();
  const std::int64_t whole = whole_bytes(reshard);
  const Report report = plan_reshard(reshard, command.transport.value_or("local"));
  if (command.json) {
    Record().add_traffic(report).add("whole_bytes", whole).print();
  } else {
    print(fmt::format("{}\n\n{}\nstaging: {}\n", to_string(reshard), explain(report),
                      format_bytes(report.staging_bytes)));
  }
}

job::Sharding sharding_of(std::string_view option, const job::Layout& layout,
                          const job::Architecture& model) {
  try {
    return job::Sharding(layout, model);
  } catch (const Error& error) {
    throw in_context(option, error);
  }
}

void plan_model(const PlanCommand& command) {
  const job::ModelSource source(command.model);
  Model model = source.tensors(command.model_dtype);
  job::Architecture architecture;
  if (job::needs_architecture(command.from) || job::needs_architecture(command.to) ||
      command.stacked_experts) {
    architecture = source.architecture();
  }
  if (command.stacked_experts) model = job::stack_experts(std::move(model));
  total_bytes(model);  // Refuses sizes that overflow.

  const job::Sharding from = sharding_of("--from", command.from, architecture);
  const job::Sharding to = sharding_of("--to", command.to, architecture);
  if (command.show == PlanView::Tensors) {
    print_tensors(command, model, to);
    return;
  }
  job::JobPlan plan(from, to, command.transport.value_or("verbs"), command.reshard.method);
  for (const TensorSpec& tensor : model) plan.add(tensor);
  print_job(command, model, job::load_nics(plan.read_by_all(), command.network));
}

}  // namespace

PlanView parse_plan_view(std::string_view text) {
  const std::string name = lowercase(trim(text));
  if (name == "nics") return PlanView::Nics;
  if (name == "tensors") return PlanView::Tensors;
  invalid("expected nics or tensors, not '{}'", text);
}

Reshard PlanCommand::equal_tensors() const {
  const auto mesh_of = [](std::string_view option, const job::Layout& layout) {
    if (const auto* mesh = std::get_if<layout::MeshLayout>(&layout)) return *mesh;
    invalid("{}: {} needs --model; with --shape, write a layout such as '4:S(0)'", option,
            job::describe(layout));
  };
  Reshard equal = reshard;
  equal.from = mesh_of("--from", from);
  equal.to = mesh_of("--to", to);
  return equal;
}

Report plan_reshard(const Reshard& reshard, const std::string& transport) {
  job::JobPlan plan(job::Sharding(reshard.from), job::Sharding(reshard.to), transport,
                    reshard.method);
  plan.add({.dtype = reshard.dtype, .shape = reshard.shape}, reshard.tensors);
  Report report = datapath::empty_report();
  for (const auto& [rank, traffic] : plan.read_by(reshard.rank)) {
    datapath::add_source(report, {traffic, fmt::format("rank {}", rank)});
  }
  return report;
}

void execute(const PlanCommand& command) {
  if (command.model.empty()) {
    plan_shape(command);
  } else {
    plan_model(command);
  }
}

}  // namespace shardwire::tools
