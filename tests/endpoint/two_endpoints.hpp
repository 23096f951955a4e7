#pragma once

#include <poll.h>

#include <cstdlib>
#include <filesystem>

#include "core/bytes.hpp"
#include "core/limits.hpp"
#include "core/random.hpp"
#include "endpoint/descriptor.hpp"
#include "layout/host_copy.hpp"
#include "shardwire/endpoint.hpp"
#include "tests/support/errors.hpp"

namespace shardwire::test {

inline constexpr auto kRefused = ErrorCode::InvalidArgument;
inline constexpr auto kStale = ErrorCode::VersionRevoked;
inline constexpr std::int64_t kSize = 2 * kMiB;
inline constexpr Seconds kLong{60};

inline Bytes noise(std::int64_t size = kSize) {
  Bytes bytes(size);
  fill_random(bytes);
  return bytes;
}

inline Bytes after(const std::vector<StridedCopy>& copies, const Bytes& source, Bytes destination) {
  for (const StridedCopy& copy : copies) {
    layout::copy_on_host(copy, reinterpret_cast<const std::byte*>(source.data()),
                         reinterpret_cast<std::byte*>(destination.data()));
  }
  return destination;
}

inline bool readable(int fd, int milliseconds) {
  pollfd entry{.fd = fd, .events = POLLIN};
  return ::poll(&entry, 1, milliseconds) == 1;
}

/// `theirs` is the owner's memory, and `ours` the user's.
class TwoEndpoints : public ::testing::TestWithParam<std::string> {
 public:
  void SetUp() override {
    const bool rdma = std::getenv("SHARDWIRE_TEST_RDMA") != nullptr;
    if ((GetParam() == "verbs") != rdma) {
      GTEST_SKIP() << "verbs runs alone, on Soft-RoCE and on the double";
    }
    owner = make_endpoint("rxe0");
    user = make_endpoint("rxe1");
    region = owner->register_memory(theirs.data(), kSize, {.writable = true});
    local = user->register_memory(ours.data(), kSize);
    remote = user->import_region(region->descriptor());
  }

  static Endpoint make_endpoint(const char* device_in_guest, EndpointOptions options = {}) {
    options.transport.transports = {GetParam()};
    if (std::filesystem::exists("/sys/class/net/roce1")) {
      options.transport.devices = {device_in_guest};
    }
    return Endpoint(options);
  }

  /// What a peer with a bug could present.
  RemoteRegion altered(const Region& of, void (*change)(endpoint::Descriptor&)) const {
    endpoint::Descriptor descriptor = endpoint::parse_descriptor(of.descriptor());
    change(descriptor);
    return user->import_region(endpoint::encode_descriptor(descriptor));
  }

  void expect_intact_and_serving() {
    EXPECT_TRUE(theirs == original);
    EXPECT_TRUE(owner->notifications().empty());
    user->prepare_read(*local, *remote, {whole}).run();
    EXPECT_TRUE(ours == original);
  }

  const StridedCopy whole{.run_length = kSize};
  const Bytes original = noise();
  Bytes theirs = original;
  Bytes ours = noise();
  std::optional<Endpoint> owner;
  std::optional<Endpoint> user;
  std::optional<Region> region;
  std::optional<Region> local;
  std::optional<RemoteRegion> remote;
};

}  // namespace shardwire::test
