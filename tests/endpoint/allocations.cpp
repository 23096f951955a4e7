#include "tests/endpoint/allocations.hpp"

#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <new>

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)

std::optional<std::uint64_t> shardwire::test::allocations_of_this_thread() {
  return std::nullopt;
}

#else

namespace {

thread_local std::uint64_t allocation_count = 0;

/// The double of libibverbs allocates for the work requests that a NIC would hold.
bool is_in_verbs_double(const void* code) {
  Dl_info place{};
  return ::dladdr(code, &place) != 0 &&
         std::strstr(place.dli_fname, "double/libibverbs") != nullptr;
}

}  // namespace

// NOLINTBEGIN(*-no-malloc, *-owning-memory)
[[gnu::noinline]] void* operator new(std::size_t size) {
  if (!is_in_verbs_double(__builtin_return_address(0))) ++allocation_count;
  if (void* memory = std::malloc(size == 0 ? 1 : size)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept {
  std::free(memory);
}
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*size*/) noexcept {
  std::free(memory);
}
// NOLINTEND(*-no-malloc, *-owning-memory)

std::optional<std::uint64_t> shardwire::test::allocations_of_this_thread() {
  return allocation_count;
}

#endif
