#pragma once

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include <fmt/core.h>
#include <gtest/gtest.h>

#include "shardwire/shardwire.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/gpu.hpp"
#include "tests/support/peer_process.hpp"
#include "tests/support/tensors.hpp"

namespace shardwire::test {

/// A transport, and where the owner's tensors lie: "copy", "caller" or "volume".
struct Way {
  std::string transport;
  std::string memory;
  Storage source = Storage::Host;
  Storage destination = Storage::Host;
};

inline void PrintTo(const Way& way, std::ostream* out) {
  *out << way.transport << '_' << way.memory;
  if (way.source == Storage::Host && way.destination == Storage::Host) return;
  constexpr std::array kNames = {"host", "gpu", "chunks"};
  *out << '_' << kNames.at(static_cast<int>(way.source)) << "_to_"
       << kNames.at(static_cast<int>(way.destination));
}

inline bool rdma_is_promised() {
  return std::getenv("SHARDWIRE_TEST_RDMA") != nullptr;
}

/// The UCX_TLS to test ucx with. UCX reads it from the environment, so each takes a run of its own.
inline std::string ucx_under_test() {
  const char* tls = std::getenv("SHARDWIRE_TEST_UCX");
  return tls != nullptr ? tls : "";
}

/// Only over shared memory does UCX treat volume memory and the caller's differently.
inline std::vector<Way> ucx_ways() {
  ::setenv("UCX_TLS", ucx_under_test().c_str(), 1);
  std::vector<Way> ways = {{"ucx", "caller"}};
  if (ucx_under_test() == "shm") ways.push_back({"ucx", "copy"});
  if (ucx_under_test() == "tcp" && built_with_gpu()) {
    ways.push_back({"ucx", "caller", Storage::Gpu, Storage::Gpu});
  }
  return ways;
}

/// The FI_PROVIDER to test libfabric with, if any.
inline std::string libfabric_under_test() {
  const char* provider = std::getenv("SHARDWIRE_TEST_LIBFABRIC");
  return provider != nullptr ? provider : "";
}

inline std::vector<Way> gpu_ways() {
  return {{"local", "copy", Storage::Gpu, Storage::Gpu},
          {"local", "caller", Storage::Chunks, Storage::Chunks},
          {"local", "caller", Storage::Gpu, Storage::Host},
          {"local", "copy", Storage::Host, Storage::Gpu},
          {"tcp", "caller", Storage::Gpu, Storage::Gpu}};
}

/// Where RDMA is promised only verbs runs, since the others ran before and emulation is slow. To
/// verbs, volume memory and the caller's are alike.
inline std::vector<Way> all_ways() {
  if (!ucx_under_test().empty()) return ucx_ways();
  if (!libfabric_under_test().empty()) {
    ::setenv("FI_PROVIDER", libfabric_under_test().c_str(), 1);
    return {{"libfabric", "caller"}};
  }
  if (rdma_is_promised()) return {{"verbs", "caller"}};
  if (gpu_is_promised()) return gpu_ways();
  std::vector<Way> ways = {{"local", "copy"},
                           {"local", "caller"},
                           {"tcp", "copy"},
                           {"tcp", "caller"},
                           {"verbs", "caller"}};
  if (built_with_gpu()) std::ranges::copy(gpu_ways(), std::back_inserter(ways));
  return ways;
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
  /// Whether another project's library moves the bytes.
  static bool foreign() { return transport() == "ucx" || transport() == "libfabric"; }
  static bool rdma() { return verbs() || (foreign() && rdma_is_promised()); }

  static bool from_gpu() { return GetParam().source != Storage::Host; }
  static bool into_gpu() { return GetParam().destination != Storage::Host; }
  static bool gpu_to_gpu() { return from_gpu() && into_gpu() && transport() == "local"; }
  /// Emulated hardware gets less to do.
  static bool slow() { return rdma() || from_gpu() || into_gpu(); }

  /// Those of `methods` that can be asked for. Only its owner, or a kernel, reaches a GPU's memory.
  static std::vector<Method> usable(std::vector<Method> methods) {
    std::erase_if(methods, [](Method method) {
      return from_gpu() && (method == Method::Span || (method == Method::Direct && !gpu_to_gpu()));
    });
    return methods;
  }

  /// A destination where this way has them.
  static Part poisoned_part(const std::string& key, const Shape& global_shape,
                            const AnySlice& slice = {}) {
    return test::poisoned_part(key, global_shape, slice, GetParam().destination);
  }

  /// In the guest, owners and readers are at the two ends of one cable.
  static std::string device(const char* in_guest) {
    return rdma() && std::filesystem::exists("/sys/class/net/roce1") ? in_guest : "";
  }

  std::unique_ptr<PeerProcess> start_owner(std::int64_t staging_bytes = 64 << 20) const {
    auto owner = std::make_unique<PeerProcess>(registry.address(), transport(), device("rxe0"),
                                               staging_bytes);
    if (from_gpu()) owner->keep_tensors_in(GetParam().source);
    return owner;
  }
  std::unique_ptr<PeerProcess> start_reader() const {
    auto reader = std::make_unique<PeerProcess>(registry.address(), transport(), device("rxe1"));
    if (into_gpu()) reader->keep_tensors_in(GetParam().destination);
    return reader;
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
