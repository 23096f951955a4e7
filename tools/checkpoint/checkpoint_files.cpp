#include "tools/checkpoint/checkpoint_files.hpp"

#include <algorithm>
#include <fstream>
#include <optional>
#include <string>

#include "core/fail.hpp"
#include "core/parsing.hpp"
#include "tools/checkpoint/safetensors.hpp"
#include "tools/cli/input_file.hpp"

namespace shardwire::tools {
namespace {

namespace fs = std::filesystem;
using FileNames = std::vector<std::string>;

constexpr std::string_view kIndexSuffix = ".safetensors.index.json";
constexpr std::string_view kFileSuffix = ".safetensors";
constexpr std::size_t kNamesShown = 3;

/// Sorted, without hidden ones.
FileNames names_in(const fs::path& folder, std::string_view suffix = {}) {
  FileNames names;
  for (const auto& entry : fs::directory_iterator(folder)) {
    std::string name = entry.path().filename();
    if (!name.starts_with('.') && name.ends_with(suffix)) names.push_back(std::move(name));
  }
  std::ranges::sort(names);
  return names;
}

/// The one that `from_pretrained` would load, or else the only one.
fs::path choose_snapshot(const fs::path& cached_model) {
  const fs::path folder = cached_model / "snapshots";
  const FileNames snapshots = names_in(folder);
  std::string revision;
  std::ifstream(cached_model / "refs" / "main") >> revision;
  if (std::ranges::binary_search(snapshots, revision)) return folder / revision;
  if (snapshots.size() == 1 && revision.empty()) return folder / snapshots.front();
  if (snapshots.empty()) invalid("{} is empty; download the model first", folder.string());
  invalid("{} has {}, and refs/main names none of them; name the snapshot to serve",
          folder.string(), join(snapshots, ", ", kNamesShown));
}

/// Files such as model-00002-of-00005.safetensors.
struct NumberedSet {
  std::string stem;
  std::size_t digits = 0;  ///< Numbers are padded to this many.
  std::string ending;
  std::uint32_t size = 0;

  [[nodiscard]] std::string name(std::uint32_t number) const {
    return fmt::format("{}{:0{}}{}{}", stem, number, digits, ending, kFileSuffix);
  }
};

std::optional<NumberedSet> numbered_set_of(std::string_view name) {
  constexpr std::string_view kOf = "-of-";
  name.remove_suffix(kFileSuffix.size());
  const std::size_t of = name.rfind(kOf);
  if (of == std::string_view::npos || of == 0) return std::nullopt;
  const auto size = to_number<std::uint32_t>(name.substr(of + kOf.size()));
  if (!size) return std::nullopt;
  const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789", of - 1) + 1);
  if (stem.size() == of) return std::nullopt;
  return NumberedSet{std::string(stem), of - stem.size(), std::string(name.substr(of)), *size};
}

/// Whether the safetensors files `names` are one numbered set. Refuses part of one, which would be
/// served as if it were the whole model.
bool is_whole_set(const fs::path& folder, const FileNames& names) {
  const std::optional<NumberedSet> set = numbered_set_of(names.front());
  if (!set || set->size == 0) return false;
  for (std::uint32_t number = 1; number <= set->size; ++number) {
    if (std::ranges::binary_search(names, set->name(number))) continue;
    invalid("{} has {}, but no {} and no index", folder.string(), names.front(), set->name(number));
  }
  return names.size() == set->size;
}

[[noreturn]] void refuse_folder(const fs::path& folder) {
  std::string hint;
  FileNames inner;
  for (const std::string& name : names_in(folder)) {
    if (name.ends_with(".bin") || name.ends_with(".pt") || name.ends_with(".pth") ||
        name.ends_with(".gguf") || name.ends_with(".distcp")) {
      hint = fmt::format("; convert {} to safetensors", name);
    }
    if (is_folder(folder / name)) inner.push_back(name);
  }
  if (hint.empty() && !inner.empty()) {
    hint = fmt::format("; name a folder in it, of {}", join(inner, ", ", kNamesShown));
  }
  invalid("{} has no safetensors file and no index{}", folder.string(), hint);
}

/// The file or index that `from_pretrained` would load, if any.
std::optional<std::string> choose_as_transformers(const fs::path& folder) {
  if (const fs::path config = folder / "config.json"; is_file(config)) {
    if (auto named = parse_text_file(config, safetensors::parse_config)) {
      if (!stays_in_folder(*named)) {
        invalid("{} names the weights {}, which are outside its folder", config.string(), *named);
      }
      return named;
    }
  }
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (is_file(folder / name)) return name;
  }
  // Any safetensors file beside these is an adapter, or is left from another save.
  for (const char* name : {"pytorch_model.bin", "pytorch_model.bin.index.json"}) {
    if (!is_file(folder / name)) continue;
    invalid(
        "{} has no model.safetensors and no model.safetensors.index.json, so its model is {}; "
        "convert {} to safetensors, or name the file to serve",
        folder.string(), name, name);
  }
  return std::nullopt;
}

FileNames choose_files(const fs::path& folder) {
  if (auto chosen = choose_as_transformers(folder)) return {std::move(*chosen)};

  FileNames names = names_in(folder, kIndexSuffix);
  if (names.size() == 1) {
    // Of x.safetensors and x.safetensors.index.json, either may be left from an earlier save.
    const fs::path single = fs::path(names.front()).stem().stem();
    if (!is_file(folder / single)) return names;
    names.push_back(single);
  } else if (names.empty()) {
    names = names_in(folder, kFileSuffix);
    if (names.empty()) refuse_folder(folder);
    if (is_whole_set(folder, names) || names.size() == 1) return names;
  }
  invalid("{} has {} but no model{}; name the index or the file to serve", folder.string(),
          join(names, ", ", kNamesShown), kIndexSuffix);
}

}  // namespace

bool is_folder(const fs::path& path) {
  std::error_code reported_on_opening;
  return fs::is_directory(path, reported_on_opening);
}

bool is_file(const fs::path& path) {
  std::error_code counts_as_absent;
  return fs::is_regular_file(path, counts_as_absent);
}

fs::path model_folder(const fs::path& folder) {
  const bool cached = is_folder(folder / "snapshots") && is_folder(folder / "blobs");
  return cached ? choose_snapshot(folder) : folder;
}

std::vector<fs::path> find_checkpoint_files(const fs::path& path) {
  if (!is_folder(path)) return {path};
  const fs::path folder = model_folder(path);
  const FileNames names = choose_files(folder);
  std::vector<fs::path> files;
  files.reserve(names.size());
  for (const std::string& name : names) files.push_back(folder / name);
  return files;
}

bool stays_in_folder(const fs::path& name) {
  const fs::path normal = name.lexically_normal();
  return normal.is_relative() && *normal.begin() != "..";
}

}  // namespace shardwire::tools
