#pragma once

#include <linux/userfaultfd.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <functional>
#include <future>
#include <string_view>

#include "core/fail.hpp"
#include "core/file_descriptor.hpp"
#include "tests/support/seccomp.hpp"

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
  constexpr int kUserModeOnly = 1;  // UFFD_USER_MODE_ONLY, which older headers lack.
  return bool(FileDescriptor(static_cast<int>(::syscall(SYS_userfaultfd, kUserModeOnly))));
}

/// Runs `body` as Docker's default profile would. The filter ends with the thread that it is on.
inline void without_userfaultfd(const std::function<void()>& body) {
  std::async(std::launch::async, [&] {
    deny_system_call(SYS_userfaultfd);
    body();
  }).get();
}

}  // namespace shardwire::test
