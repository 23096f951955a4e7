#pragma once

#include <cstdlib>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include <fmt/core.h>
#include <gtest/gtest.h>

#include "shardwire/shardwire.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/peer_process.hpp"
#include "tests/support/tensors.hpp"

namespace shardwire::test {

/// A transport, and where the owner's tensors lie: "copy", "caller" or "volume".
struct Way {
  std::string transport;
  std::string memory;
};

inline void PrintTo(const Way& way, std::ostream* out) {
  *out << way.transport << '_' << way.memory;
}

inline bool rdma_is_promised() {
  return std::getenv("SHARDWIRE_TEST_RDMA") != nullptr;
}

/// Where RDMA is promised only verbs runs, since the others ran before and emulation is slow. To
/// verbs, volume memory and the caller's are alike.
inline std::vector<Way> all_ways() {
  if (rdma_is_promised()) return {{"verbs", "caller"}};
  return {{"local", "copy"},
          {"local", "caller"},
          {"tcp", "copy"},
          {"tcp", "caller"},
          {"verbs", "caller"}};
}

/// The registry and the reader are in this process, and each volume is in one of its own.
class OverTransport : public ::testing::TestWithParam<Way> {
 public:
  void SetUp() override {
    if (!verbs() || rdma_is_promised()) return;
    GTEST_SKIP() << "verbs needs a device: `./dev test softroce` runs this on Soft-RoCE";
  }

  static const std::string& transport() { return GetParam().transport; }
  static const std::string& memory() { return GetParam().memory; }
  static bool verbs() { return transport() == "verbs"; }

  /// In the guest, owners and readers are at the two ends of one cable.
  static std::string device(const char* in_guest) {
    return verbs() && std::filesystem::exists("/sys/class/net/roce1") ? in_guest : "";
  }

  std::unique_ptr<PeerProcess> start_owner(std::int64_t staging_bytes = 64 << 20) const {
    return std::make_unique<PeerProcess>(registry.address(), transport(), device("rxe0"),
                                         staging_bytes);
  }
  std::unique_ptr<PeerProcess> start_reader() const {
    return std::make_unique<PeerProcess>(registry.address(), transport(), device("rxe1"));
  }
  Client make_client(Method method = Method::Auto, std::int64_t staging_bytes = 64 << 20) const {
    TransportOptions options{.transports = {transport()}, .staging_bytes = staging_bytes};
    if (!device("rxe1").empty()) options.devices = {device("rxe1")};
    return Client(registry.address(), {options, method});
  }

  static std::string part_text(const std::string& key, const Shape& shape,
                               const std::string& layout, std::int64_t rank) {
    return fmt::format("{} {} {} {} {}", key, shape.at(0), shape.at(1), layout, rank);
  }

  /// One owner for each of `ranks`, holding version 1 of "w".
  std::vector<std::unique_ptr<PeerProcess>> put_sharded(const Shape& shape,
                                                        const std::string& layout,
                                                        int ranks) const {
    std::vector<std::unique_ptr<PeerProcess>> owners;
    for (int rank = 0; rank < ranks; ++rank) {
      owners.emplace_back(start_owner())
          ->run(fmt::format("put {} {} 1", part_text("w", shape, layout, rank), memory()));
    }
    return owners;
  }

  Registry registry;
};

}  // namespace shardwire::test
