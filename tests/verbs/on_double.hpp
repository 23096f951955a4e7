#pragma once

#include <gtest/gtest.h>

#include "tests/verbs/double/nic.hpp"
#include "tests/verbs/rig.hpp"

namespace shardwire::test {

/// Starts with two RoCE devices on one network, and ends by checking for leaks and broken rules.
class OnDouble : public ::testing::Test {
 protected:
  void SetUp() override { cable_ = *prepare_cable(); }
  void TearDown() override { check_aftermath(); }

  Cable cable_;
};

}  // namespace shardwire::test
