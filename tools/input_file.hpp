#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "core/file_descriptor.hpp"

namespace shardwire::tools {

/// A regular file. It is read and not mapped, so that one which shrinks is an error, not SIGBUS.
class InputFile {
 public:
  explicit InputFile(const std::filesystem::path& path);

  [[nodiscard]] std::int64_t size() const { return size_; }
  /// Fills `bytes` from `offset`, or throws.
  void read(std::int64_t offset, std::span<std::byte> bytes) const;
  [[nodiscard]] std::string read_text(std::int64_t offset, std::int64_t length) const;

 private:
  std::string path_;
  FileDescriptor file_;
  std::int64_t size_ = 0;
};

}  // namespace shardwire::tools
