#pragma once

#include <filesystem>
#include <vector>

namespace shardwire::tools {

/// Both follow links, and are false for what cannot be looked at.
bool is_folder(const std::filesystem::path& path);
bool is_file(const std::filesystem::path& path);

/// The folder itself, or of a model in a Hugging Face cache, the snapshot to load.
std::filesystem::path model_folder(const std::filesystem::path& folder);

/// What `path` stands for: one index, or the safetensors files that make up a model. It may be such
/// a file, a folder of them, or a model's folder in a Hugging Face cache. Where transformers'
/// `from_pretrained` would choose, so does this. Otherwise it refuses to guess.
std::vector<std::filesystem::path> find_checkpoint_files(const std::filesystem::path& path);

/// Whether a file name from an index or a config lies under the folder that it is relative to.
bool stays_in_folder(const std::filesystem::path& name);

}  // namespace shardwire::tools
