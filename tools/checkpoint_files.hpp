#pragma once

#include <filesystem>
#include <vector>

namespace shardwire::tools {

/// What `path` stands for: one index, or the safetensors files that make up a model. It may be such
/// a file, a folder of them, or a model's folder in a Hugging Face cache. Refuses to guess.
std::vector<std::filesystem::path> find_checkpoint_files(const std::filesystem::path& path);

}  // namespace shardwire::tools
