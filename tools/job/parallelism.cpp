#include "tools/job/parallelism.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "core/fail.hpp"
#include "core/limits.hpp"
#include "core/parsing.hpp"
#include "core/text.hpp"

namespace shardwire::tools::job {
namespace {

constexpr std::array<std::pair<std::string_view, std::int64_t Parallelism::*>, 6> kDegrees = {{
    {"pp", &Parallelism::pp},
    {"dp", &Parallelism::dp},
    {"fsdp", &Parallelism::fsdp},
    {"tp", &Parallelism::tp},
    {"ep", &Parallelism::ep},
    {"etp", &Parallelism::etp},
}};

std::map<std::string, std::int64_t> parse_degrees(std::string_view text) {
  std::map<std::string, std::int64_t> degrees;
  const auto add = [&](const std::string& name, std::string_view value) {
    const auto degree = to_number<std::int64_t>(value);
    if (!degree || *degree < 1 || *degree > kMaxWorldSize) {
      invalid("{} takes a whole number from 1 to {}, not '{}'", name, kMaxWorldSize, value);
    }
    if (!degrees.emplace(name, *degree).second) invalid("'{}' gives {} twice", text, name);
  };
  const std::string lower = lowercase(text);
  for (const std::string_view item : split(lower, ",")) {
    const std::vector<std::string_view> sides = split(item, "=");
    if (sides.size() != 2) invalid("expected NAME=N, such as fsdp=64, not '{}'", item);
    if (sides[0] != "hsdp") {
      add(std::string(sides[0]), sides[1]);
      continue;
    }
    const std::vector<std::string_view> sizes = split(sides[1], "x");
    if (sizes.size() != 2) invalid("hsdp takes REPLICASxSHARDS, such as 4x128, not '{}'", sides[1]);
    add("dp", sizes[0]);
    add("fsdp", sizes[1]);
  }
  return degrees;
}

Parallelism parse_parallelism(std::string_view text) {
  Parallelism job;
  const std::map<std::string, std::int64_t> degrees = parse_degrees(text);
  for (const auto& [name, degree] : degrees) {
    const auto* known = std::ranges::find(kDegrees, name, &decltype(kDegrees)::value_type::first);
    if (known == kDegrees.end()) {
      invalid("unknown degree '{}'; use fsdp, hsdp, dp, tp, pp, ep or etp", name);
    }
    job.*known->second = degree;
  }
  if (job.stage_size() > kMaxWorldSize / job.pp) {
    invalid("the layout {} has more than {} ranks", text, kMaxWorldSize);
  }
  if (!degrees.contains("etp") && job.ep == 1) job.etp = job.tp;
  const std::int64_t available = (job.fsdp == 1 ? job.dp : job.fsdp) * job.tp;
  if (available % (job.ep * job.etp) != 0) {
    invalid("ep adds no ranks, so ep x etp = {} must divide {} x tp = {}", job.ep * job.etp,
            job.fsdp == 1 ? "dp" : "fsdp", available);
  }
  return job;
}

}  // namespace

Layout parse_layout(std::string_view text) {
  if (text.find('=') < text.find(':')) return parse_parallelism(text);
  if (text.find(':') == std::string_view::npos) {
    invalid(
        "expected MESH:PLACEMENTS, such as '4:S(0)', or degrees, such as fsdp=64,ep=8, not '{}'",
        text);
  }
  return layout::MeshLayout::parse(text);
}

std::string describe(const Layout& layout) {
  const auto* job = std::get_if<Parallelism>(&layout);
  if (job == nullptr) return to_string(std::get<layout::MeshLayout>(layout));
  std::vector<std::string> degrees;
  for (const auto& [name, degree] : kDegrees) {
    const std::int64_t implied = name == "etp" && job->ep == 1 ? job->tp : 1;
    if (job->*degree != implied) degrees.push_back(fmt::format("{}={}", name, job->*degree));
  }
  return degrees.empty() ? "dp=1" : join(degrees, ",");
}

std::int64_t world_size(const Layout& layout) {
  return std::visit([](const auto& side) { return side.world_size(); }, layout);
}

bool needs_architecture(const Layout& layout) {
  const auto* job = std::get_if<Parallelism>(&layout);
  return job != nullptr && std::max({job->pp, job->tp, job->ep, job->etp}) > 1;
}

}  // namespace shardwire::tools::job
