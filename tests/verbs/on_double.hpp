#pragma once

#include <cstring>
#include <vector>

#include <gtest/gtest.h>

#include "core/limits.hpp"
#include "tests/support/peer_process.hpp"
#include "tests/verbs/double/nic.hpp"
#include "tests/verbs/rig.hpp"

namespace shardwire::test {

/// Starts with two RoCE devices on one network, and ends by checking for leaks and broken rules.
class OnDouble : public ::testing::Test {
 protected:
  void SetUp() override { cable_ = *prepare_cable(); }
  void TearDown() override { check_aftermath(); }

  /// More than a lane does before another could be opened, from and to 1 MiB.
  static StridedCopy long_copy() { return {.run_length = kMiB, .loops = {{.count = 5}}}; }

  /// Whether windows of long jobs come to keep `lanes` queue pairs busy.
  static bool fills_lanes(const Rig& rig, int lanes, int extra_jobs = 0) {
    const Source source = rig.publish(kMiB);
    const Buffer target = rig.destination(kMiB);
    return eventually([&] {
      nic::behave({.pace = nic::Pace::OnlyProbes});
      std::vector<Read> reads(source.remote->model().window + extra_jobs);
      for (Read& read : reads) read = rig.start(source, target, {long_copy()});
      const int busy = nic::census().busy_queue_pairs;
      nic::behave({});
      for (Read& read : reads) EXPECT_FALSE(read.outcome.get().error);
      EXPECT_EQ(std::memcmp(source.mapping->data(), target.mapping->data(), kMiB), 0);
      return busy == lanes;
    });
  }

  Cable cable_;
};

}  // namespace shardwire::test
