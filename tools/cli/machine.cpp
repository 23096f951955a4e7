#include "tools/cli/machine.hpp"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <string>

#include "core/fail.hpp"
#include "core/limits.hpp"
#include "core/text.hpp"

namespace shardwire::tools {

std::int64_t installed_memory() {
  return ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE);
}

void check_memory_fits(std::int64_t needed, std::string_view users) {
  if (needed <= installed_memory()) return;
  fail(ErrorCode::LimitExceeded, "{} need {}, and this machine has {}", users, format_bytes(needed),
       format_bytes(installed_memory()));
}

std::int64_t cache_bytes() {
  // By level, then by the processors that share it.
  std::map<int, std::map<std::string, std::int64_t>> caches;
  std::error_code ignored;
  for (const auto& cpu : std::filesystem::directory_iterator("/sys/devices/system/cpu", ignored)) {
    for (const auto& cache : std::filesystem::directory_iterator(cpu.path() / "cache", ignored)) {
      int level = 0;
      std::string sharers;
      std::int64_t kibibytes = 0;
      std::ifstream(cache.path() / "level") >> level;
      std::ifstream(cache.path() / "shared_cpu_list") >> sharers;
      std::ifstream(cache.path() / "size") >> kibibytes;
      caches[level][sharers] = kibibytes * kKiB;
    }
  }
  std::int64_t total = 0;
  if (caches.empty()) return total;
  for (const auto& [sharers, size] : caches.rbegin()->second) total += size;
  return total;
}

}  // namespace shardwire::tools
