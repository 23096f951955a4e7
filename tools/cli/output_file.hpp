#pragma once

#include <cstddef>
#include <filesystem>
#include <span>

#include "core/file_descriptor.hpp"
#include "core/immovable.hpp"

namespace shardwire::tools {

/// A file that takes its name, whole, at `commit`, and otherwise leaves no trace. A device or a
/// pipe, such as /dev/null, is written to directly.
class OutputFile : Immovable {
 public:
  explicit OutputFile(const std::filesystem::path& path);
  ~OutputFile();

  void write(std::span<const std::byte> bytes);
  void commit();

 private:
  void open_draft();
  [[noreturn]] void fail_to_write() const;

  std::filesystem::path path_;
  std::filesystem::path draft_path_;  ///< Beside `path_`. Empty for a device or a pipe.
  bool draft_has_name_ = false;
  FileDescriptor file_;
};

}  // namespace shardwire::tools
