#include "tools/bench/cases.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <ranges>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/checked.hpp"
#include "core/limits.hpp"
#include "core/parsing.hpp"
#include "core/text.hpp"
#include "tools/checkpoint/model.hpp"
#include "tools/cli/argument_values.hpp"
#include "tools/cli/machine.hpp"

namespace shardwire::tools::bench {
namespace {

struct NamedCase {
  std::string_view name;
  std::int64_t rows;
  std::int64_t columns;
  std::string_view to;
};

/// All are bf16, held as 2:S(0).
constexpr std::array<NamedCase, 4> kNamedCases = {{{"contiguous", 2048, 768, "1:R"},
                                                   {"moe", 2048, 768, "4:S(1)"},
                                                   {"columns", 1024, 4096, "2:S(1)"},
                                                   {"small", 32, 256, "1:R"}}};
constexpr std::int64_t kDefaultIterations = 10;

std::int64_t parse_size(std::string_view text) {
  constexpr std::int64_t kLargest = 1024 * kGiB;
  const std::string spelled = lowercase(text);
  const std::size_t digits = std::min(spelled.find_first_not_of("0123456789"), spelled.size());
  const std::map<std::string, std::int64_t> units = {{"", 1},     {"b", 1},      {"k", kKiB},
                                                     {"m", kMiB}, {"kib", kKiB}, {"mib", kMiB},
                                                     {"g", kGiB}, {"gib", kGiB}};
  const auto number = to_number<std::int64_t>(spelled.substr(0, digits));
  const auto unit = units.find(std::string(trim(spelled.substr(digits))));
  if (!number || unit == units.end() || *number < 1 || *number > kLargest / unit->second) {
    invalid("expected a size from 1 to 1024G, such as 384, 4K or 64M, not '{}'", text);
  }
  return *number * unit->second;
}

/// As `parse_size` reads it.
std::string spell_size(std::int64_t size) {
  std::size_t unit = 0;
  for (; size % 1024 == 0 && unit < 3; ++unit) size /= 1024;
  return fmt::format("{}{}", size, std::array{"", "K", "M", "G"}.at(unit));
}

/// What a reader must want, so that the memory and not a cache sets the pace.
std::int64_t bytes_past_caches(SourceMemory memory) {
  // A GPU moves less than this in the time that it takes to start and await a kernel a few times.
  if (memory == SourceMemory::Cuda) return 512 * kMiB;
  return std::min(std::max(4 * cache_bytes(), 192 * kMiB), installed_memory() / 32);
}

/// The command's rank, method and count of tensors, applied to a case.
Reshard sized_reshard(const BenchCommand& command, Shape shape, DType dtype, std::string_view from,
                      std::string_view to) {
  Reshard reshard = command.reshard;
  reshard.shape = std::move(shape);
  reshard.dtype = dtype;
  reshard.from = layout::MeshLayout::parse(from);
  reshard.to = layout::MeshLayout::parse(to);
  const std::int64_t each =
      total_bytes(shard_model(uniform_model(reshard.shape, dtype, 1), reshard.to, 0));
  reshard.tensors = command.tensors.value_or(divide_up(bytes_past_caches(command.memory), each));
  return reshard;
}

}  // namespace

std::vector<std::string> parse_cases(std::string_view text) {
  std::vector<std::string> names;
  for (const std::string& given : parse_list(lowercase(text))) {
    const std::size_t before = names.size();
    for (const NamedCase& known : kNamedCases) {
      if (given == known.name || given == "all") names.emplace_back(known.name);
    }
    if (names.size() == before) invalid("unknown case '{}'; use {} or all", given, known_cases());
  }
  return names;
}

std::string known_cases() {
  return fmt::to_string(fmt::join(std::views::transform(kNamedCases, &NamedCase::name), ", "));
}

std::vector<std::int64_t> parse_sizes(std::string_view text) {
  std::vector<std::int64_t> sizes;
  for (const std::string& item : parse_list(text)) {
    const std::vector<std::string_view> ends = split(item, ":");
    const std::int64_t first = parse_size(ends.front());
    const std::int64_t last = parse_size(ends.back());
    if (ends.size() > 2 || first > last) invalid("expected a range such as 4K:1M, not '{}'", item);
    for (std::int64_t size = first; size <= last; size *= 2) sizes.push_back(size);
  }
  return sizes;
}

std::vector<Case> choose_cases(const BenchCommand& command) {
  std::vector<Case> cases;
  const auto add = [&](std::string name, Reshard reshard,
                       std::int64_t iterations = kDefaultIterations) {
    cases.push_back({std::move(name), std::move(reshard), command.iterations.value_or(iterations)});
  };

  if (!command.reshard.shape.empty()) {
    add("custom", command.reshard);
    cases.back().reshard.tensors = command.tensors.value_or(1);
  }
  std::vector<std::string> names = command.cases;
  if (cases.empty() && names.empty() && command.sizes.empty() && command.runs.empty()) {
    names = {"contiguous", "moe"};
  }
  for (const std::string& name : names) {
    const NamedCase& named = *std::ranges::find(kNamedCases, name, &NamedCase::name);
    add(name,
        sized_reshard(command, {named.rows, named.columns}, DType::BFloat16, "2:S(0)", named.to));
  }
  for (const std::int64_t size : command.sizes) {
    Reshard reshard = sized_reshard(command, {size}, DType::UInt8, "1:R", "1:R");
    reshard.tensors = command.tensors.value_or(1);
    // Short pulls are cheap to repeat, and their p99 needs it.
    add(fmt::format("size {}", spell_size(size)), reshard,
        std::clamp<std::int64_t>(256 * kMiB / size / reshard.tensors, kDefaultIterations, 1000));
  }
  for (const std::int64_t run : command.runs) {
    const std::int64_t rows = std::max<std::int64_t>(2 * kMiB / run, 4);
    add(fmt::format("runs {}", spell_size(run)),
        sized_reshard(command, {rows, 2 * run}, DType::UInt8, "2:S(0)", "2:S(1)"));
  }
  return cases;
}

}  // namespace shardwire::tools::bench
