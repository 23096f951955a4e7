#include "engine/catalog/key_match.hpp"

#include <algorithm>
#include <array>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "engine/records/key_names.hpp"

namespace shardwire::engine {
namespace {

constexpr std::size_t kKeysListed = 20;

std::string describe_keys(const std::vector<std::string>& keys, std::size_t most) {
  if (keys.size() == 1) return fmt::format("the key '{}'", keys.front());
  return fmt::format("these {} keys: {}", keys.size(), join(keys, ", ", most));
}

bool differ_by_a_prefix(const std::string& left, const std::string& right) {
  return left.ends_with('.' + right) || right.ends_with('.' + left);
}

std::vector<std::string> keys_besides(const TrainingRun& run,
                                      std::span<const std::string> source_keys) {
  const std::unordered_set<std::string_view> read(source_keys.begin(), source_keys.end());
  std::vector<std::string> others = run.keys();
  std::erase_if(others, [&](const std::string& key) { return read.contains(key); });
  return others;
}

/// Gives those that have no source yet the only unread key that differs from theirs by wrappers.
void match_unwrapped(const TrainingRun& run, std::span<const WantedKey> wanted,
                     std::vector<std::string>& source_keys) {
  std::unordered_map<std::string, std::vector<std::string>> by_bare_name;
  for (std::string& key : keys_besides(run, source_keys)) {
    by_bare_name[unwrapped(key)].push_back(std::move(key));
  }
  // "module" may also be a module's own name, so two destinations never get one key this way.
  std::unordered_map<std::string, std::set<std::string_view>> askers;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (source_keys[i].empty()) askers[unwrapped(wanted[i].key)].insert(wanted[i].key);
  }
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (!source_keys[i].empty()) continue;
    const auto found = by_bare_name.find(unwrapped(wanted[i].key));
    if (found != by_bare_name.end() && found->second.size() == 1 &&
        askers[found->first].size() == 1)
      source_keys[i] = found->second.front();
  }
}

}  // namespace

std::vector<std::string> match_keys(const TrainingRun& run, std::span<const WantedKey> wanted,
                                    bool falls_back) {
  std::vector<std::string> source_keys;
  source_keys.reserve(wanted.size());
  for (const WantedKey& each : wanted) source_keys.push_back(run.has(each.key) ? each.key : "");
  if (std::ranges::none_of(source_keys, &std::string::empty)) return source_keys;
  match_unwrapped(run, wanted, source_keys);
  if (!falls_back) return source_keys;

  std::unordered_map<std::string_view, std::string> matched;
  for (std::size_t i = 0; i < wanted.size(); ++i) matched.emplace(wanted[i].key, source_keys[i]);
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    for (const std::string& fallback : wanted[i].fallbacks) {
      if (!source_keys[i].empty()) break;
      const auto [known, added] = matched.try_emplace(fallback);
      if (added) known->second = match_keys(run, std::array{WantedKey{fallback}}, false).front();
      source_keys[i] = known->second;
    }
  }
  return source_keys;
}

std::vector<std::string> unread_keys(const TrainingRun& run,
                                     std::span<const std::string> source_keys) {
  std::vector<std::string> unread = keys_besides(run, source_keys);
  if (unread.empty()) return unread;
  std::unordered_set<std::string_view> read(source_keys.begin(), source_keys.end());
  std::unordered_set<std::string_view> tied;
  for (const Manifest* manifest : run.layout->distinct_manifests()) {
    const auto& ties = manifest->form_list->ties;
    std::set<std::uint32_t> read_firsts;
    for (const auto& [entry, first] : ties) {
      if (read.contains(manifest->key(entry)) || read.contains(manifest->key(first))) {
        read_firsts.insert(first);
      }
    }
    for (const auto& [entry, first] : ties) {
      if (read_firsts.contains(first)) tied.insert({manifest->key(entry), manifest->key(first)});
    }
  }
  std::erase_if(unread, [&](const std::string& key) { return tied.contains(key); });
  return unread;
}

void check_layers_are_whole(std::span<const WantedKey> wanted,
                            std::span<const std::string> source_keys,
                            const std::vector<std::string>& unread) {
  if (unread.empty()) return;
  // A layer with a weight has no parts that a model can do without, not even in modules below it,
  // as LoRA's are. Others may hold the layers of other ranks, and the root holds anything.
  std::unordered_map<std::string_view, std::string_view> read_in;
  std::unordered_set<std::string_view> with_weight;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (!wanted[i].whole_layer || source_keys[i].empty()) continue;
    const bool is_weight = source_keys[i] == "weight" || source_keys[i].ends_with(".weight");
    const std::string_view layer = layer_of(source_keys[i]);
    if (is_weight || !layer.empty()) read_in.emplace(layer, source_keys[i]);
    if (is_weight && !layer.empty()) with_weight.insert(layer);
  }
  const auto read_beside = [&](std::string_view key) -> std::string_view {
    std::string_view layer = layer_of(key);
    if (read_in.contains(layer)) return read_in.at(layer);
    while (!layer.empty() && !with_weight.contains(layer)) layer = layer_of(layer);
    return layer.empty() ? "" : read_in.at(layer);
  };
  std::vector<std::string> skipped = unread;
  std::erase_if(skipped, [&](const std::string& key) {
    return read_beside(key).empty() || key.ends_with("_extra_state");
  });
  if (skipped.empty()) return;
  invalid(
      "the model reads '{}', but has no place for {}, so it would compute something else than "
      "the source does; build it with the source's config, or pass strict=False",
      read_beside(skipped.front()), describe_keys(skipped, kKeysListed));
}

std::string describe_missing(const TrainingRun& run, std::span<const std::string> source_keys,
                             const std::vector<std::string>& missing) {
  const std::vector<std::string> unasked = keys_besides(run, source_keys);
  const auto like = std::ranges::find_if(
      unasked, [&](const std::string& key) { return differ_by_a_prefix(key, missing.front()); });
  if (like != unasked.end()) {
    return fmt::format("no rank of '{}' has {}; it has '{}', so the names may differ by a prefix",
                       run.name, describe_keys(missing, 3), *like);
  }
  return fmt::format("no rank of '{}' has {}{}", run.name, describe_keys(missing, kKeysListed),
                     describe_nearest(missing.front(), unasked));
}

}  // namespace shardwire::engine
