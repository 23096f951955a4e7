#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "tools/checkpoint/model.hpp"
#include "tools/cli/input_file.hpp"

namespace shardwire::tools {

/// Safetensors files whose headers have been checked. No tensor is read until it is asked for.
class Checkpoint {
 public:
  struct Stored {
    TensorSpec tensor;
    std::shared_ptr<const InputFile> file;
    std::int64_t offset = 0;  ///< From the start of the file.
  };

  /// `path` is anything that `find_checkpoint_files` takes.
  explicit Checkpoint(const std::filesystem::path& path);

  /// In the order of their names.
  [[nodiscard]] Model model() const;
  /// Fills the part with its slice of the tensor named by its key.
  void load(const Part& part) const;

 private:
  std::map<std::string, Stored> tensors_;
};

}  // namespace shardwire::tools
