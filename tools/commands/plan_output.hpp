#pragma once

#include <vector>

#include "tools/checkpoint/model.hpp"
#include "tools/commands/plan_command.hpp"
#include "tools/job/network.hpp"
#include "tools/job/sharding.hpp"

// What `plan --model` prints, as tables or as JSON.
namespace shardwire::tools {

void print_job(const PlanCommand& command, const Model& model,
               const std::vector<job::NicLoad>& nics);

/// Each tensor, with the slice that the command's rank holds in `workers`.
void print_tensors(const PlanCommand& command, const Model& model, const job::Sharding& workers);

}  // namespace shardwire::tools
