#include "tools/job/model_source.hpp"

#include <algorithm>
#include <string>
#include <string_view>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "core/text.hpp"
#include "tools/checkpoint/checkpoint.hpp"
#include "tools/checkpoint/checkpoint_files.hpp"
#include "tools/checkpoint/safetensors.hpp"
#include "tools/cli/console.hpp"
#include "tools/cli/input_file.hpp"

namespace shardwire::tools::job {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kConfigName = "config.json";

bool is_json(const fs::path& path) {
  return lowercase(path.extension().string()) == ".json";
}

bool is_index(std::string_view json) {
  return safetensors::parse_file(json, "file").contains("weight_map");
}

bool has_safetensors(const fs::path& folder) {
  return std::ranges::any_of(fs::directory_iterator(folder), [](const fs::directory_entry& entry) {
    const std::string name = entry.path().filename();
    return name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json");
  });
}

std::optional<std::string> first_absent_file(const fs::path& index) {
  for (const auto& [name, file] : parse_text_file(index, safetensors::parse_index)) {
    if (!is_file(index.parent_path() / file)) return file;
  }
  return std::nullopt;
}

void warn_of_others(const fs::path& index, const Model& model) {
  auto others = parse_text_file(index, safetensors::parse_index);
  for (const TensorSpec& tensor : model) others.erase(tensor.name);
  if (others.empty()) return;
  log(LogLevel::Warning,
      fmt::format("the plan leaves out {} that the index has and the config lacks, such as '{}'",
                  counted(others.size(), "tensor"), others.begin()->first));
}

}  // namespace

ModelSource::ModelSource(const fs::path& path) {
  if (is_folder(path)) {
    const fs::path folder = model_folder(path);
    config_ = folder / kConfigName;
    if (is_file(config_) && !has_safetensors(folder)) return;
  } else if (is_json(path) && !parse_text_file(path, is_index)) {
    config_ = path;
    return;
  } else {
    config_ = path.parent_path() / kConfigName;
  }

  const fs::path first = find_checkpoint_files(path).front();
  const std::optional<std::string> absent =
      is_json(first) ? first_absent_file(first) : std::nullopt;
  if (!absent) {
    checkpoint_ = path;
  } else if (is_file(config_)) {
    bare_index_ = first;
  } else {
    invalid("{} has no shapes; put the files that it names beside it, such as {}, or else {}",
            first.string(), *absent, kConfigName);
  }
}

Model ModelSource::tensors(std::optional<DType> dtype) const {
  if (!checkpoint_.empty()) {
    if (dtype) {
      invalid("the files of {} fix each tensor's type; drop --dtype, or name the model's {}",
              checkpoint_.string(), kConfigName);
    }
    return Checkpoint(checkpoint_).model();
  }
  Model model =
      parse_text_file(config_, [&](std::string_view json) { return parse_tensors(json, dtype); });
  if (!bare_index_.empty()) warn_of_others(bare_index_, model);
  return model;
}

Architecture ModelSource::architecture() const {
  if (!is_file(config_)) {
    invalid("tp, ep, pp and --stacked-experts need the model's config, and there is no {}",
            config_.string());
  }
  return parse_text_file(config_, [&](std::string_view json) {
    if (!checkpoint_.empty()) check_quantization(json);
    return parse_architecture(json);
  });
}

}  // namespace shardwire::tools::job
