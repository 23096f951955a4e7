#pragma once

#include <gtest/gtest.h>

#include "shardwire/shardwire.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/peer_process.hpp"
#include "tests/support/tensors.hpp"

namespace shardwire::test {

inline constexpr auto kInvalid = ErrorCode::InvalidArgument;

/// A registry, two volumes and a client, all in this process.
class Cluster : public ::testing::Test {
 public:
  Registry registry;
  Volume volume{registry.address()};
  Volume second{registry.address()};
  Client client{registry.address()};
};

inline Slice rows(std::int64_t first, std::int64_t count, std::int64_t columns) {
  return {{first, 0}, {count, columns}};
}

}  // namespace shardwire::test
