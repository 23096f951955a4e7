// Whether one call costs more for the calls before it, or beside it.
#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <functional>
#include <future>
#include <thread>

#include "core/fail.hpp"
#include "shardwire/shardwire.hpp"
#include "tests/registry/bench_cases.hpp"
#include "tests/registry/relay.hpp"
#include "tests/support/tensors.hpp"

namespace shardwire::test {
namespace {

using namespace std::chrono_literals;

double heap_mib() {
  const struct mallinfo2 heap = ::mallinfo2();
  return static_cast<double>(heap.uordblks + heap.hblkhd) / (1 << 20);
}

/// Prints the CPU time of `count` steps, of the first and last tenth of them, and what they keep.
void measure_steps(const Site& site, const std::string& name, std::int64_t count,
                   const std::function<void(std::int64_t)>& step) {
  const double heap = heap_mib();
  const double registry_memory = peak_mib(site.pid);
  const std::int64_t tenth = std::max<std::int64_t>(count / 10, 1);
  const auto run = [&](std::int64_t first, std::int64_t last) {
    const std::array before = {cpu_ms(::getpid()), cpu_ms(site.pid)};
    for (std::int64_t i = first; i < last; ++i) step(i);
    return std::array{cpu_ms(::getpid()) - before[0], cpu_ms(site.pid) - before[1]};
  };
  const auto first = run(0, tenth);
  const auto middle = run(tenth, count - tenth);
  const auto last = run(std::max(tenth, count - tenth), count);
  fmt::print("{}: CPU {:.0f} ms here and {:.0f} ms in the registry; ", name,
             first[0] + middle[0] + last[0], first[1] + middle[1] + last[1]);
  if (count > 1) {
    fmt::print("last tenth {:.2f}x and {:.2f}x the first; ", last[0] / first[0],
               last[1] / first[1]);
  }
  fmt::print("memory {:+.1f} and {:+.1f} MiB\n", heap_mib() - heap,
             peak_mib(site.pid) - registry_memory);
  static_cast<void>(std::fflush(stdout));
}

}  // namespace

void measure_shards(const Site& site, std::int64_t count) {
  const std::string address = site.address(site.endpoint);
  const Shape shape = {count, 4};
  const auto row = [&](std::int64_t i, std::uint64_t version) {
    return source_part("w", shape, Slice{{i, 0}, {1, 4}}, version);
  };
  Client client(address);
  const auto check = [&](const std::string& name, std::uint64_t version) {
    measure_steps(site, name + ", get", 1, [&](std::int64_t) {
      if (!holds({"", client.get("w")}, version)) invalid("wrong bytes");
    });
  };
  // The second version finds the first one there, and ends it.
  for (const std::int64_t volume_count : {1, 8}) {
    std::vector<Volume> volumes;
    while (std::ssize(volumes) < volume_count) volumes.emplace_back(address);
    const std::string name = fmt::format("{} shards from {} volume(s)", count, volume_count);
    for (const std::uint64_t version : {1, 2}) {
      measure_steps(site, fmt::format("{}, version {}", name, version), count, [&](std::int64_t i) {
        volumes[i % volume_count].put(row(i, version), {.version = version});
      });
    }
    check(name, 2);
    client.delete_key("w");
  }
  Volume volume(address);
  for (const std::uint64_t version : {1, 2}) {
    std::vector<Part> rows;
    while (std::ssize(rows) < count) rows.push_back(row(std::ssize(rows), version));
    measure_steps(site, fmt::format("{} shards in a batch, version {}", count, version), 1,
                  [&](std::int64_t) {
                    volume.put_batch(rows, {.version = version, .timeout = Seconds(600)});
                  });
  }
}

void measure_cycles(const Site& site, std::int64_t count) {
  Volume volume(site.address(site.endpoint));
  Client client(site.address(site.endpoint));
  const Part source = source_part("w", {16});
  const Part out = poisoned_part("w", {16});
  const auto pull_from = [&](Share& share, const std::string& name) {
    Subscription subscription = client.subscribe(name, {out});
    subscription.pull();
    share.wait_pulled(1);
    subscription.close();
  };
  Share lasting = volume.share("model", {source});
  lasting.publish(1);
  measure_steps(site, fmt::format("{} subscriptions", count), count,
                [&](std::int64_t) { pull_from(lasting, "model"); });
  measure_steps(site, fmt::format("{} names", count), count, [&](std::int64_t i) {
    const std::string name = fmt::format("model{}", i);
    Share share = volume.share(name, {source});
    share.publish(1);
    pull_from(share, name);
    share.close();
  });
}

void measure_crowd(const Site& site, std::int64_t ranks) {
  const Relay relay(site.endpoint);
  const Shape shape = {ranks, 4};
  const auto join_all = [&](const std::string& name, const std::string& via) {
    std::vector<std::future<Share>> joining;
    joining.reserve(ranks);
    for (std::int64_t rank = 0; rank < ranks; ++rank) {
      joining.push_back(std::async(std::launch::async, [&, rank] {
        Share share = Volume(site.address(via), {{.transports = {"tcp"}}})
                          .share(name, {source_part("w", shape, Slice{{rank, 0}, {1, 4}})},
                                 {.rank = rank, .world_size = ranks});
        share.publish(1);
        return share;
      }));
    }
    std::vector<Share> shares;
    std::string failure = "none failed";
    for (auto& each : joining) {
      try {
        shares.push_back(each.get());
      } catch (const Error& error) {
        failure = error.what();
      }
    }
    fmt::print("{} of {} ranks joined a {} registry; {}\n", shares.size(), ranks, name, failure);
    return shares;
  };

  {
    const double before = cpu_ms(site.pid);
    const std::vector<Share> shares = join_all("running", relay.address());
    fmt::print("for each rank it sent {} B, and took {:.2f} ms of CPU\n",
               relay.bytes_from_server() / ranks,
               (cpu_ms(site.pid) - before) / static_cast<double>(ranks));
  }
  // The two long stops outlast the limits on dialling and on proving the token.
  const std::jthread starving([&](const std::stop_token& joined) {
    for (int stops = 0; !joined.stop_requested(); ++stops) {
      ::kill(site.pid, SIGSTOP);
      std::this_thread::sleep_for(stops == 0 ? 11s : stops == 1 ? 6s : 30ms);
      ::kill(site.pid, SIGCONT);
      std::this_thread::sleep_for(stops == 0 ? 2ms : 30ms);
    }
  });
  join_all("starved", site.endpoint);
}

}  // namespace shardwire::test
