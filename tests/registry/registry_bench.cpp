// How the control plane grows. Each size is measured on a registry of its own.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <map>
#include <span>
#include <vector>

#include <fmt/core.h>

#include "tests/registry/bench_cases.hpp"

int main(int argc, char** argv) {
  namespace test = shardwire::test;
  const std::map<std::string, void (*)(const test::Site&, std::int64_t)> cases = {
      {"keys", test::measure_keys},
      {"traffic", test::measure_traffic},
      {"shards", test::measure_shards},
      {"cycles", test::measure_cycles},
      {"crowd", test::measure_crowd}};
  const std::vector<std::string> words(argv, argv + argc);
  if (argc < 4 || !cases.contains(words[1])) {
    fmt::print(
        stderr,
        "usage: registry_bench CASE embedded|etcd SIZE...\n"
        "  keys     time and memory, by the number of keys\n"
        "  traffic  the registry's load, by the number of ranks\n"
        "  shards   the cost of a put, by the number of shards of its key\n"
        "  cycles   the cost of a subscription or share, by the number that have closed\n"
        "  crowd    that many ranks join at once, while the registry is stopped and slowed\n");
    return 2;
  }
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);
  for (const std::string& size : std::span(words).subspan(3)) {
    // In a process of its own, so that no size inherits another's heap.
    if (::fork() == 0) {
      cases.at(words[1])(test::Site(words[2]), std::stol(size));
      return 0;
    }
    int status = 0;
    if (::wait(&status) < 0 || status != 0) return 1;
  }
}
