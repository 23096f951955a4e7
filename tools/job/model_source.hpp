#pragma once

#include <filesystem>
#include <optional>

#include "tools/checkpoint/model.hpp"
#include "tools/job/model_config.hpp"

namespace shardwire::tools::job {

/// A model's tensors, without their data. They come from the headers of the safetensors files where
/// those exist, and otherwise from the config.
class ModelSource {
 public:
  /// `path` is a config, or anything that `find_checkpoint_files` takes.
  explicit ModelSource(const std::filesystem::path& path);

  /// `dtype` replaces the config's, and is refused where files give the types.
  [[nodiscard]] Model tensors(std::optional<DType> dtype) const;
  /// Only a config has it.
  [[nodiscard]] Architecture architecture() const;

 private:
  std::filesystem::path config_;      ///< It need not exist if there is a checkpoint.
  std::filesystem::path checkpoint_;  ///< Empty unless its files exist.
  std::filesystem::path bare_index_;  ///< An index whose files do not.
};

}  // namespace shardwire::tools::job
