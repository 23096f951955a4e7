#pragma once

#include <algorithm>
#include <array>
#include <atomic>

#include <fmt/core.h>

#include "tests/engine/cluster.hpp"

namespace shardwire::test {

inline ReadOptions verified() {
  return {.timeout = Seconds(60), .verify = true};
}

inline constexpr int kKeys = 4;

/// One rank's slices of a model whose keys take a wave or half a wave each.
inline std::vector<Part> model_parts(const std::string& layout, int rank) {
  const Shape shape = {256, 256};
  std::vector<Part> parts;
  parts.reserve(kKeys);
  for (int key = kKeys; key > 0; --key) {
    parts.push_back(poisoned_part(fmt::format("k{}", key), shape, rank_slice(layout, rank, shape)));
  }
  return parts;
}

inline std::uint64_t seed_of(const Part& part, std::uint64_t version) {
  return (version * 1000) + part.key.back();
}

struct Worker {
  explicit Worker(const std::string& registry, const std::string& layout = "1:R", int rank = 0,
                  Seconds failover_after = Seconds(60))
      : parts(model_parts(layout, rank)),
        client(registry, {.transport = {{"tcp"}}, .failover_after = failover_after}),
        subscription(client.subscribe("model", parts, {.reshare = true})) {}

  [[nodiscard]] bool has(std::uint64_t version) const {
    return std::ranges::all_of(
        parts, [&](const Part& part) { return holds(part, seed_of(part, version)); });
  }

  std::vector<Part> parts;
  Client client;
  Subscription subscription;
};

class FanOut : public Cluster {
 public:
  static constexpr std::uint64_t kModelBytes = kKeys * 256UL * 256 * 4;

  FanOut() { start_trainers(); }

  void start_trainers() {
    shares.clear();
    shares.push_back(volume.share("model", sources[0], {.rank = 0, .world_size = 2, .run = "job"}));
    shares.push_back(second.share("model", sources[1], {.rank = 1, .world_size = 2, .run = "job"}));
  }

  void step(std::uint64_t version, std::uint64_t salt = 0) {
    for (int rank = 0; rank < 2; ++rank) {
      shares[rank].update(version, [&] {
        for (const Part& part : sources.at(rank)) fill(part, seed_of(part, version + salt));
      });
    }
  }

  [[nodiscard]] std::uint64_t from_trainers(const Report& report) const {
    std::uint64_t bytes = 0;
    for (const SourceTraffic& traffic : report.sources) {
      const bool trainer = traffic.source == volume.address() || traffic.source == second.address();
      if (trainer) bytes += traffic.wire_bytes;
    }
    return bytes;
  }

  /// Starts a pull that stops in its second wave until `resume` is set.
  Handle<Report> stall(Worker& worker) {
    stalled = false;
    auto pull = worker.subscription.pull_async({.read = {.progress = [this](auto done, auto) {
                                                  if (done <= kModelBytes / kKeys) return;
                                                  stalled = true;
                                                  eventually([&] { return resume.load(); });
                                                  if (dies) throw std::range_error("crashed");
                                                }}});
    EXPECT_TRUE(eventually([&] { return stalled.load(); }));
    return pull;
  }

  std::array<std::vector<Part>, 2> sources = {model_parts("2:S(0)", 0), model_parts("2:S(0)", 1)};
  std::vector<Share> shares;
  std::atomic<bool> stalled = false;
  std::atomic<bool> resume = false;
  std::atomic<bool> dies = false;
};

}  // namespace shardwire::test
