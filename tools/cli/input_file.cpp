#include "tools/cli/input_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include "core/fail.hpp"

namespace shardwire::tools {

// O_NONBLOCK keeps a named pipe from blocking before it can be refused.
InputFile::InputFile(const std::filesystem::path& path)
    : path_(path), file_(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  struct stat status{};
  if (!file_ || ::fstat(file_.get(), &status) != 0) {
    const int number = errno;
    std::error_code ignored;
    if (number == ENOENT && std::filesystem::is_symlink(path, ignored)) {
      invalid("{} is a symbolic link to a file that does not exist", path_);
    }
    fail_system("open " + path_, number);
  }
  if (!S_ISREG(status.st_mode)) invalid("{} is not a regular file", path_);
  size_ = status.st_size;
}

void InputFile::read(std::int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::pread(file_.get(), bytes.data(), bytes.size(), offset);
    if (count < 0) {
      const int number = errno;
      if (number == EINTR) continue;
      fail_system("read " + path_, number);
    }
    if (count == 0) invalid("{} was truncated while it was being read", path_);
    offset += count;
    bytes = bytes.subspan(count);
  }
}

std::string InputFile::read_text(std::int64_t offset, std::int64_t length) const {
  std::string text(length, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

}  // namespace shardwire::tools
