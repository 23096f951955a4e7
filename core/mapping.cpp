#include "core/mapping.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <string>

#include "core/checked.hpp"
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

constexpr std::int64_t kHugePage = 2 * kMiB;
/// MADV_COLLAPSE, of Linux 6.1, which older headers lack.
constexpr int kCollapse = 25;
/// F_SEAL_FUTURE_WRITE, of Linux 5.1, likewise.
constexpr int kSealFutureWrite = 0x10;

/// Like mmap, but at a multiple of the huge page size: only there can such pages be mapped whole.
void* map_aligned(std::int64_t size, int protection, int flags, int fd) {
  const std::size_t length = round_up(size, ::sysconf(_SC_PAGESIZE));
  void* room = ::mmap(nullptr, length + kHugePage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) return room;
  const std::size_t lead = -std::bit_cast<std::uintptr_t>(room) % kHugePage;
  std::byte* start = static_cast<std::byte*>(room) + lead;
  if (::mmap(start, length, protection, flags | MAP_FIXED, fd, 0) == MAP_FAILED) {
    const int number = errno;
    ::munmap(room, length + kHugePage);
    errno = number;
    return MAP_FAILED;
  }
  if (lead > 0) ::munmap(room, lead);
  ::munmap(start + length, kHugePage - lead);
  ::madvise(start, length, MADV_HUGEPAGE);
  return start;
}

/// Most systems give shared memory huge pages only when asked in this way. They are filled, mapped
/// by readers and freed many times faster. Where there are none to be had, small ones serve.
void commit_huge_pages(const Mapping& mapping) {
  for (std::int64_t offset = 0; offset + kHugePage <= mapping.size(); offset += kHugePage) {
    std::byte* page = mapping.data() + offset;
    *static_cast<volatile std::byte*>(page) = {};
    if (::madvise(page, kHugePage, kCollapse) != 0) return;
  }
}

/// The number that follows `label` in a file of the kernel's, or that starts it if there is none.
std::int64_t number_in(const char* path, std::string_view label, std::int64_t otherwise) {
  std::ifstream file(path);
  for (std::string word; word != label && file >> word;) {
  }
  std::int64_t number = 0;
  return file >> number ? number : otherwise;
}

}  // namespace

void check_free_memory(std::int64_t size, std::string_view purpose) {
  const std::int64_t free =
      std::min(number_in("/proc/meminfo", "MemAvailable:", INT64_MAX / kKiB) * kKiB,
               number_in("/sys/fs/cgroup/memory.max", "", INT64_MAX) -
                   number_in("/sys/fs/cgroup/memory.stat", "anon", 0) -
                   number_in("/sys/fs/cgroup/memory.stat", "shmem", 0));
  if (size <= free) return;
  fail(ErrorCode::LimitExceeded, "{} needs {} of host memory, and {} are free", purpose,
       format_bytes(size), format_bytes(std::max<std::int64_t>(free, 0)));
}

Mapping::Mapping(std::int64_t size, int protection, int flags, int fd) : size_(size) {
  void* address = size >= kHugePage ? map_aligned(size, protection, flags, fd)
                                    : ::mmap(nullptr, size, protection, flags, fd, 0);
  if (address == MAP_FAILED) {
    const int number = errno;
    fail_system(fmt::format("map {} of memory", format_bytes(size)), number);
  }
  data_ = static_cast<std::byte*>(address);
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
  commit_huge_pages(*mapping);
  // Before Linux 5.1 the write seal is missing. The memory then stays private to this process.
  constexpr int kSeals = F_SEAL_SHRINK | F_SEAL_GROW | kSealFutureWrite | F_SEAL_SEAL;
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
