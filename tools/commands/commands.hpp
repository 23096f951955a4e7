#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "layout/mesh.hpp"
#include "shardwire/options.hpp"
#include "shardwire/registry.hpp"
#include "tools/bench/cases.hpp"
#include "tools/cli/metrics_file.hpp"
#include "tools/cli/slice_expression.hpp"
#include "tools/commands/plan_command.hpp"
#include "tools/commands/survey_output.hpp"

// One struct of checked arguments and one `execute` for each subcommand. A failure is an Error.
namespace shardwire::tools {

struct DemoCommand {
  TransportOptions transport;
  bool json = false;
};

struct RegistryCommand {
  RegistryOptions options;
  MetricsFileOptions metrics;
  bool json = false;
};

struct ServeCommand {
  std::filesystem::path checkpoint;
  std::string name;
  std::string registry;
  layout::MeshLayout layout{.mesh = {1}, .placements = {Placement{}}};
  std::int64_t rank = 0;
  TransportOptions transport;
  std::string listen;
  std::string run;
  bool replace = false;
  std::uint64_t version = 1;
  MetricsFileOptions metrics;
  std::optional<Seconds> timeout;
  bool json = false;
};

struct GetCommand {
  std::string name;
  std::string registry;
  std::optional<SliceExpression> slice;
  std::optional<layout::MeshLayout> layout;
  std::int64_t rank = 0;
  TransportOptions transport;
  Method method = Method::Auto;
  std::optional<Seconds> timeout;
  std::filesystem::path output;
  bool verify = false;
  bool json = false;
};

struct ListCommand {
  std::string registry;
  std::string prefix;
  Sections sections;  ///< Empty unless they were chosen.
  bool json = false;
};

struct DoctorCommand {
  TransportOptions transport;
  bool self_test = false;
  bool json = false;
};

void execute(const DemoCommand& command);
void execute(const RegistryCommand& command);
void execute(const ServeCommand& command);
void execute(const GetCommand& command);
void execute(const ListCommand& command);
void execute(const bench::BenchCommand& command);
void execute(const DoctorCommand& command);

}  // namespace shardwire::tools
