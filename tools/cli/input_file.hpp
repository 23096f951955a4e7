#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

#include "core/fail.hpp"
#include "core/file_descriptor.hpp"
#include "core/text.hpp"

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

/// What `parse` makes of a whole file, such as an index. Errors name the file.
template <class Parser>
auto parse_text_file(const std::filesystem::path& path, const Parser& parse) {
  constexpr std::int64_t kLargest = 100'000'000;
  const InputFile file(path);
  try {
    if (file.size() > kLargest) invalid("{} of text are too many", format_bytes(file.size()));
    return parse(file.read_text(0, file.size()));
  } catch (const Error& error) {
    throw in_context(path.string(), error);
  }
}

}  // namespace shardwire::tools
