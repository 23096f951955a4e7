// What a whole job costs the registry, by the number of its keys and of its ranks.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <optional>

#include "core/fail.hpp"
#include "shardwire/shardwire.hpp"
#include "tests/registry/bench_cases.hpp"
#include "tests/registry/relay.hpp"
#include "tests/support/tensors.hpp"

namespace shardwire::test {
namespace {

std::string key_number(std::int64_t i) {
  return fmt::format("layers.{}.experts.{}.weight", i / 100, i % 100);
}

}  // namespace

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

}  // namespace shardwire::test
