#include "engine/records/key_names.hpp"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <numeric>

#include <fmt/core.h>

#include "core/text.hpp"

namespace shardwire::engine {
namespace {

constexpr std::array<std::string_view, 4> kWrapperSteps = {
    "module.", "_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module."};
constexpr std::size_t kNearestShown = 3;
constexpr std::size_t kLettersCompared = 96;

/// Of the ends of the names, which bounds the work.
std::size_t edit_distance(std::string_view left, std::string_view right) {
  for (std::string_view* name : {&left, &right}) {
    name->remove_prefix(name->size() - std::min(name->size(), kLettersCompared));
  }
  std::vector<std::size_t> row(right.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : left) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t replaced = diagonal + (letter == right[i - 1] ? 0 : 1);
      diagonal = row[i];
      row[i] = std::min({replaced, row[i] + 1, row[i - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string_view layer_of(std::string_view key) {
  const std::size_t dot = key.rfind('.');
  return key.substr(0, dot == std::string_view::npos ? 0 : dot);
}

bool is_wrapped(std::string_view key) {
  return key.find("module.") != std::string_view::npos ||
         key.find("_orig_mod.") != std::string_view::npos;
}

std::string unwrapped(std::string_view key) {
  std::string bare;
  while (!key.empty()) {
    const std::string_view step = key.substr(0, std::min(key.find('.'), key.size() - 1) + 1);
    if (std::ranges::find(kWrapperSteps, step) == kWrapperSteps.end()) bare += step;
    key.remove_prefix(step.size());
  }
  return bare;
}

bool override_matches(const std::string& pattern, const std::string& key) {
  const auto matches = [&](const std::string& name) {
    return pattern == name || ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
  };
  return matches(key) || (is_wrapped(key) && matches(unwrapped(key)));
}

std::string describe_nearest(std::string_view wanted, const std::vector<std::string>& names) {
  std::vector<std::pair<std::size_t, std::string_view>> ranked;
  ranked.reserve(names.size());
  for (const std::string& name : names) ranked.emplace_back(edit_distance(wanted, name), name);
  std::ranges::sort(ranked);
  ranked.resize(std::min(ranked.size(), kNearestShown));
  if (ranked.empty()) return "";
  std::vector<std::string> quoted;
  quoted.reserve(ranked.size());
  for (const auto& [distance, name] : ranked) quoted.push_back(fmt::format("'{}'", name));
  return fmt::format("; the nearest {} {}", quoted.size() == 1 ? "is" : "are", join(quoted, ", "));
}

}  // namespace shardwire::engine
