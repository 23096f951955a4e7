#include "core/mapping.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>

#include "core/fail.hpp"
#include "core/limits.hpp"
#include "core/text.hpp"

namespace shardwire {
namespace {

// The kernel does not account a memfd when it is sized: too large a one ends in the OOM killer.
void check_fits_in_memory(std::int64_t size) {
  struct sysinfo machine{};
  if (::sysinfo(&machine) != 0) return;
  const std::uint64_t total = (machine.totalram + machine.totalswap) * machine.mem_unit;
  if (static_cast<std::uint64_t>(size) > total) {
    fail(ErrorCode::LimitExceeded, "cannot allocate {}: this machine has {}", format_bytes(size),
         format_bytes(total));
  }
}

}  // namespace

Mapping::Mapping(std::int64_t size, int protection, int flags, int fd) : size_(size) {
  void* address = ::mmap(nullptr, size, protection, flags, fd, 0);
  if (address == MAP_FAILED) {
    const int number = errno;
    fail_system(fmt::format("map {} of memory", format_bytes(size)), number);
  }
  data_ = static_cast<std::byte*>(address);
  if (size >= 2 * kMiB) ::madvise(address, size, MADV_HUGEPAGE);
}

Mapping::~Mapping() {
  ::munmap(data_, size_);
}

std::shared_ptr<Mapping> Mapping::anonymous(std::int64_t size) {
  return std::make_shared<Mapping>(size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
}

std::shared_ptr<Mapping> Mapping::shareable(std::int64_t size) {
  check_fits_in_memory(size);
  FileDescriptor file(::memfd_create("shardwire", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || ::ftruncate(file.get(), size) != 0) fail_system("create shared memory");
  auto mapping = std::make_shared<Mapping>(size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get());
  // Before Linux 5.1 the write seal is missing. The memory then stays private to this process.
  constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_FUTURE_WRITE | F_SEAL_SEAL;
  if (::fcntl(file.get(), F_ADD_SEALS, kSeals) == 0) mapping->file_ = std::move(file);
  return mapping;
}

std::shared_ptr<Mapping> Mapping::of_peer(const FileDescriptor& file, std::int64_t size) {
  struct stat status{};
  const int seals = ::fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || ::fstat(file.get(), &status) != 0 ||
      status.st_size < size) {
    fail(ErrorCode::Unsupported, "the peer's shared memory is not sealed at {} bytes", size);
  }
  return std::make_shared<Mapping>(size, PROT_READ, MAP_SHARED, file.get());
}

}  // namespace shardwire
