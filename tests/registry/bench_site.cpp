#include "tests/registry/bench_site.hpp"

#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <ctime>
#include <fstream>

#include "core/fail.hpp"
#include "core/file_descriptor.hpp"
#include "shardwire/registry.hpp"

namespace shardwire::test {

Site::Site(const std::string& kind) {
  if (kind == "etcd") {
    endpoint = etcd_.emplace().endpoint();
    pid = etcd_->pid();
    return;
  }
  std::array<int, 2> ends{};
  if (::pipe(ends.data()) != 0) fail_system("make a pipe");
  const FileDescriptor from(ends[0]);
  const FileDescriptor to(ends[1]);
  if (const pid_t child = ::fork(); child != 0) {
    pid = child;
    endpoint.resize(64);
    endpoint.resize(::read(from.get(), endpoint.data(), endpoint.size()));
    return;
  }
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  const Registry registry;
  if (::write(to.get(), registry.address().c_str(), registry.address().size()) > 0) ::pause();
  ::_exit(1);
}

double cpu_ms(pid_t pid) {
  clockid_t clock = 0;
  timespec time{};
  if (::clock_getcpuclockid(pid, &clock) != 0 || ::clock_gettime(clock, &time) != 0) {
    fail_system("read a CPU clock");
  }
  return (static_cast<double>(time.tv_sec) * 1e3) + (static_cast<double>(time.tv_nsec) / 1e6);
}

double peak_mib(pid_t pid) {
  std::ifstream status(fmt::format("/proc/{}/status", pid));
  double kib = 0;
  for (std::string word; status >> word && word != "VmHWM:";) {
  }
  status >> kib;
  return kib / 1024;
}

}  // namespace shardwire::test
