// How the control plane grows. Each figure is taken on a registry of its own.
//
//   registry_bench keys embedded|etcd COUNT...       time and memory, by the number of keys
//   registry_bench traffic embedded|etcd RANKS...    the registry's load, by the size of the job
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <fstream>
#include <optional>

#include "core/fail.hpp"
#include "shardwire/shardwire.hpp"
#include "tests/registry/etcd_server.hpp"
#include "tests/registry/relay.hpp"
#include "tests/support/tensors.hpp"

namespace shardwire::test {
namespace {

/// A registry in another process, so that its CPU time and memory are its own.
class Site : Immovable {
 public:
  explicit Site(const std::string& kind) {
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

  [[nodiscard]] std::string address(const std::string& via) const {
    return etcd_ ? "etcd://" + via : via;
  }

  std::string endpoint;
  pid_t pid = 0;

 private:
  std::optional<EtcdCluster> etcd_;
};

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

std::string key_number(std::int64_t i) {
  return fmt::format("layers.{}.experts.{}.weight", i / 100, i % 100);
}

void measure_keys(const Site& site, std::int64_t count) {
  Volume volume(site.address(site.endpoint));
  Client client(site.address(site.endpoint));
  std::vector<Part> sources;
  std::vector<Part> outs;
  for (std::int64_t i = 0; i < count; ++i) {
    sources.push_back(source_part(key_number(i), {16}));
    outs.push_back(poisoned_part(key_number(i), {16}));
  }
  const double memory_before = peak_mib(::getpid()) + peak_mib(site.pid);
  std::string line = fmt::format("{} keys:", count);
  const auto start = Clock::now();
  const auto time = [&](const char* name, const auto& step) {
    const auto before = Clock::now();
    step();
    line += fmt::format(" {} {:.1f} ms,", name, Seconds(Clock::now() - before).count() * 1e3);
  };
  std::optional<Share> share;
  time("share", [&] { share.emplace(volume.share("model", sources, {.copy = true})).publish(1); });
  time("pull", [&] { client.subscribe("model", outs).pull(); });
  time("put", [&] { volume.put_batch(sources); });
  time("get", [&] { client.get_batch(outs); });
  time("list", [&] { client.keys(); });
  fmt::print("{} all {:.1f} ms, memory {:.1f} MiB\n", line,
             Seconds(Clock::now() - start).count() * 1e3,
             peak_mib(::getpid()) + peak_mib(site.pid) - memory_before);
  if (!holds(outs.back(), 1)) invalid("wrong bytes");
}

/// As many workers as trainers, and each worker reads from four of them.
void measure_traffic(const Site& site, std::int64_t ranks) {
  constexpr std::int64_t kKeys = 10;
  const Relay relay(site.endpoint);
  const std::string address = site.address(relay.address());
  const TransportOptions tcp{.transports = {"tcp"}};
  std::vector<Share> shares;
  std::vector<Client> clients;
  std::vector<Subscription> subscriptions;
  const auto phase = [&](const char* name, const auto& step) {
    const auto counted = [&](const char* counter) {
      double sum = 0;
      for (const Client& client : clients)
        sum += static_cast<double>(client.counters().at(counter));
      return sum / static_cast<double>(ranks);
    };
    const auto snapshot = [&] {
      return std::array{static_cast<double>(relay.bytes_to_server()),
                        static_cast<double>(relay.bytes_from_server()),
                        cpu_ms(site.pid),
                        cpu_ms(::getpid()),
                        counted("registry_requests"),
                        counted("control_messages")};
    };
    auto used = snapshot();
    step();
    std::ranges::transform(snapshot(), used, used.begin(), std::minus{});
    fmt::print(
        "{} ranks, {}: registry in {:.0f} B, out {:.0f} B, CPU {:.1f} ms; others' CPU {:.0f} ms; "
        "each worker {:.1f} requests and {:.1f} messages to trainers\n",
        ranks, name, used[0], used[1], used[2], used[3], used[4], used[5]);
  };
  const auto publish = [&](std::uint64_t version) {
    for (Share& share : shares) share.update(version, [] {});
  };
  const auto pull = [&](std::uint64_t version, const auto& meanwhile) {
    std::vector<Handle<Report>> pulls;
    pulls.reserve(ranks);
    for (Subscription& each : subscriptions)
      pulls.push_back(each.pull_async({.min_version = version}));
    meanwhile();
    for (auto& each : pulls) each.wait();
  };
  phase("join", [&] {
    for (std::int64_t rank = 0; rank < ranks; ++rank) {
      std::vector<Part> sources;
      std::vector<Part> outs;
      for (std::int64_t i = 0; i < kKeys; ++i) {
        sources.push_back(source_part(key_number(i), {ranks, 4}, Slice{{rank, 0}, {1, 4}}));
        outs.push_back(
            poisoned_part(key_number(i), {ranks, 4}, Slice{{rank / 4 * 4, rank % 4}, {4, 1}}));
      }
      shares.push_back(
          Volume(address, {tcp}).share("model", sources, {.rank = rank, .world_size = ranks}));
      subscriptions.push_back(
          clients.emplace_back(address, ClientOptions{tcp}).subscribe("model", outs));
    }
  });
  phase("first publish", [&] { publish(1); });
  phase("first pull", [&] { pull(1, [] {}); });
  phase("publish", [&] { publish(2); });
  phase("pull", [&] { pull(2, [] {}); });
  phase("wait_pulled on one rank", [&] { shares.front().wait_pulled(ranks); });
  phase("publish to waiting workers", [&] { pull(3, [&] { publish(3); }); });
  phase("idle for 5 s", [] { Deadline(Seconds(5)).sleep(Seconds(5)); });
}

}  // namespace
}  // namespace shardwire::test

int main(int count, char** arguments) {
  using shardwire::test::Site;
  const std::vector<std::string> words(arguments, arguments + count);
  if (count < 4 || (words[1] != "keys" && words[1] != "traffic")) {
    fmt::print(stderr, "usage: registry_bench keys|traffic embedded|etcd SIZE...\n");
    return 2;
  }
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &files);
  for (const std::string& size : std::span(words).subspan(3)) {
    // In a process of its own, so that no size inherits another's heap.
    if (::fork() == 0) {
      (words[1] == "keys" ? shardwire::test::measure_keys : shardwire::test::measure_traffic)(
          Site(words[2]), std::stol(size));
      return 0;
    }
    int status = 0;
    if (::wait(&status) < 0 || status != 0) return 1;
  }
}
