#include "verbs/devices/locked_memory.hpp"

#include <sys/resource.h>

#include <fstream>
#include <string>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace shardwire::verbs {
namespace {

std::uint64_t pinned_bytes() {
  std::ifstream status("/proc/self/status");
  std::uint64_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == "VmPin:" && status >> kibibytes) break;
  }
  return kibibytes * kKiB;
}

}  // namespace

void fail_pinning(std::string_view action, int number, std::int64_t bytes) {
  rlimit limit{};
  // The kernel says EPERM if the limit is zero.
  if ((number == ENOMEM || number == EPERM) && ::getrlimit(RLIMIT_MEMLOCK, &limit) == 0) {
    const std::uint64_t pinned = pinned_bytes();
    if (pinned + bytes > limit.rlim_cur) {
      fail(ErrorCode::LimitExceeded,
           "cannot {}: that needs {} of locked memory besides the {} in use, and the limit "
           "(RLIMIT_MEMLOCK) is {}; raise it with `ulimit -l unlimited`, Docker's `--ulimit "
           "memlock=-1` or systemd's `LimitMEMLOCK=infinity`, or grant CAP_IPC_LOCK",
           action, format_bytes(bytes), format_bytes(pinned), format_bytes(limit.rlim_cur));
    }
  }
  fail_system(action, number);
}

}  // namespace shardwire::verbs
