#include "tools/cli/output_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdio>

#include "core/fail.hpp"
#include "core/limits.hpp"
#include "core/random.hpp"
#include "tools/cli/signals.hpp"

namespace shardwire::tools {

OutputFile::OutputFile(const std::filesystem::path& path) : path_(path) {
  struct stat existing{};
  if (::stat(path.c_str(), &existing) != 0) {
    if (errno != ENOENT) fail_to_write();
    open_draft();
  } else if (S_ISREG(existing.st_mode)) {
    path_ = std::filesystem::canonical(path);
    open_draft();
    ::fchmod(file_.get(), existing.st_mode & ACCESSPERMS);
  } else {
    file_ = FileDescriptor(::open(path.c_str(), O_WRONLY | O_CLOEXEC));
    if (!file_) fail_to_write();
  }
}

OutputFile::~OutputFile() {
  if (draft_has_name_) ::unlink(draft_path_.c_str());
}

void OutputFile::open_draft() {
  const std::filesystem::path folder = path_.has_parent_path() ? path_.parent_path() : ".";
  draft_path_ = folder / fmt::format(".shardwire-{:016x}.partial", random_id());
  // A file with no name vanishes even if the process is killed, but NFS and others have none.
  int fd = ::open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, DEFFILEMODE);
  if (fd < 0) {
    fd = ::open(draft_path_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, DEFFILEMODE);
    if (fd < 0) fail_to_write();
    draft_has_name_ = true;
  }
  file_ = FileDescriptor(fd);
}

void OutputFile::write(std::span<const std::byte> bytes) {
  constexpr std::size_t kBytesBetweenStopChecks = 16 * kMiB;
  while (!bytes.empty()) {
    throw_if_stop_requested();
    const ssize_t count =
        ::write(file_.get(), bytes.data(), std::min(bytes.size(), kBytesBetweenStopChecks));
    if (count >= 0) {
      bytes = bytes.subspan(count);
    } else if (errno != EINTR) {
      fail_to_write();
    }
  }
}

void OutputFile::commit() {
  if (draft_path_.empty()) return;
  if (::fsync(file_.get()) != 0) fail_to_write();
  throw_if_stop_requested();
  if (!draft_has_name_) {
    // A link cannot replace a file, so the draft gets a name of its own first.
    const std::string open_file = fmt::format("/proc/self/fd/{}", file_.get());
    if (::linkat(AT_FDCWD, open_file.c_str(), AT_FDCWD, draft_path_.c_str(), AT_SYMLINK_FOLLOW) !=
        0) {
      fail_to_write();
    }
    draft_has_name_ = true;
  }
  if (std::rename(draft_path_.c_str(), path_.c_str()) != 0) fail_to_write();
  draft_has_name_ = false;
}

void OutputFile::fail_to_write() const {
  const int number = errno;
  fail_system("write " + path_.string(), number);
}

}  // namespace shardwire::tools
