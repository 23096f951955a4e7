#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "shardwire/report.hpp"
#include "tools/job/network.hpp"
#include "tools/job/parallelism.hpp"
#include "tools/synthetic/reshard.hpp"

namespace shardwire::tools {

enum class PlanView { Summary, Nics, Tensors };

PlanView parse_plan_view(std::string_view text);

/// Plans one rank's read of equal tensors, or with a `model` a whole job.
struct PlanCommand {
  Reshard reshard;  ///< Without its layouts. Of a model, only the rank and the method count.
  job::Layout from;
  job::Layout to;
  std::optional<std::string> transport;
  bool json = false;

  std::filesystem::path model;
  std::optional<DType> model_dtype;
  bool stacked_experts = false;
  job::Network network;
  PlanView show = PlanView::Summary;

  /// `reshard` with its layouts, which must be meshes.
  [[nodiscard]] Reshard equal_tensors() const;
};

/// What the reshard's rank would read from each source.
Report plan_reshard(const Reshard& reshard, const std::string& transport);

void execute(const PlanCommand& command);

}  // namespace shardwire::tools
