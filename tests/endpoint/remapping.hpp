#pragma once

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <linux/userfaultfd.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <functional>
#include <future>
#include <string_view>

#include "core/fail.hpp"
#include "core/file_descriptor.hpp"

// The ways in which an address comes to have other pages.
namespace shardwire::test {

inline constexpr std::int64_t kPage = 4096;

inline std::byte* map_pages(std::byte* at, std::int64_t size) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | (at != nullptr ? MAP_FIXED : 0);
  void* pages = ::mmap(at, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (pages == MAP_FAILED) fail_system("map pages");
  return static_cast<std::byte*>(pages);
}

inline void move_pages(std::byte* from, std::byte* to, std::int64_t size, int flags = 0) {
  if (::mremap(from, size, size, MREMAP_MAYMOVE | MREMAP_FIXED | flags, to) != to) {
    fail_system("move pages");
  }
}

struct Remapping {
  std::string_view name;
  void (*apply)(std::byte* data, std::int64_t size);
};

inline constexpr std::array<Remapping, 6> kRemappings = {{
    {"munmap and mmap",
     [](std::byte* data, std::int64_t size) {
       ::munmap(data, size);
       map_pages(data, size);
     }},
    {"mmap on top", [](std::byte* data, std::int64_t size) { map_pages(data, size); }},
    {"mremap on top",
     [](std::byte* data, std::int64_t size) { move_pages(map_pages(nullptr, size), data, size); }},
    {"mremap away",
     [](std::byte* data, std::int64_t size) {
       std::byte* elsewhere = map_pages(nullptr, size);
       move_pages(data, elsewhere, size, MREMAP_DONTUNMAP);
       ::munmap(elsewhere, size);
     }},
    {"discard", [](std::byte* data, std::int64_t size) { ::madvise(data, size, MADV_DONTNEED); }},
    {"discard the last page",
     [](std::byte* data, std::int64_t size) {
       ::madvise(data + size - kPage, kPage, MADV_DONTNEED);
     }},
}};

inline bool has_userfaultfd() {
  return bool(FileDescriptor(static_cast<int>(::syscall(SYS_userfaultfd, UFFD_USER_MODE_ONLY))));
}

/// Runs `body` as Docker's default profile would. The filter ends with the thread that it is on.
inline void without_userfaultfd(const std::function<void()>& body) {
  std::async(std::launch::async, [&] {
    std::array<sock_filter, 4> filter = {{
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_userfaultfd, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    }};
    sock_fprog program{filter.size(), filter.data()};
    if (::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        ::syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &program) != 0) {
      fail_system("install a seccomp filter");
    }
    body();
  }).get();
}

}  // namespace shardwire::test
