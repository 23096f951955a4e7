// What compiled programs rely on, and so may never change. The names are in tests/python/surface.

#include <cstddef>
#include <string>

#include <gtest/gtest.h>

#include "core/tensor/dtype.hpp"
#include "shardwire/shardwire.h"
#include "shardwire/shardwire.hpp"

namespace shardwire::test {
namespace {

// These are array elements with no `struct_size`.
static_assert(sizeof(shardwire_stream) == 16);
static_assert(sizeof(shardwire_loop) == 24);
static_assert(sizeof(shardwire_copy) == 56);
static_assert(sizeof(shardwire_bucket) == 16);
static_assert(sizeof(shardwire_completion) == 24);

// Padding at the end could hold anything, so a later release could put no field there.
template <class Struct>
constexpr bool kEndsWithReserved =
    offsetof(Struct, reserved) + sizeof(Struct::reserved) == sizeof(Struct);
static_assert(kEndsWithReserved<shardwire_part>);
static_assert(kEndsWithReserved<shardwire_share_options>);
static_assert(kEndsWithReserved<shardwire_subscribe_options>);

// Each struct that has grown went on where it had ended.
static_assert(offsetof(shardwire_call_options, min_version) == 72);
static_assert(offsetof(shardwire_options, spin) == 88);
static_assert(offsetof(shardwire_part, slice) == 72);
static_assert(offsetof(shardwire_report, wait_seconds) == 136);

TEST(Compatibility, EachStatusIsNamedAsItsErrorCode) {
  EXPECT_STREQ(shardwire_status_name(SHARDWIRE_OK), "OK");
  for (int status = SHARDWIRE_INVALID_ARGUMENT; status <= SHARDWIRE_VERIFY_FAILED; ++status) {
    EXPECT_EQ(shardwire_status_name(status), to_string(static_cast<ErrorCode>(status)));
  }
  EXPECT_STREQ(shardwire_status_name(SHARDWIRE_VERIFY_FAILED + 1), "Unknown");
  EXPECT_EQ(std::string(shardwire_version()).find_first_not_of("0123456789"), 1);
}

TEST(Compatibility, EveryDTypeAndMethodHasOneNameInCAndCpp) {
  const Registry registry;
  Volume volume(registry.address());
  for (const DType dtype : kAllDTypes) {
    volume.put(std::string(to_string(dtype)), allocate_tensor({2}, dtype));
  }
  for (const Method method : {Method::Auto, Method::Direct, Method::Span, Method::Pack}) {
    const std::string method_name(to_string(method));
    const shardwire_options options{.struct_size = sizeof options, .method = method_name.c_str()};
    shardwire_client* client = nullptr;
    ASSERT_EQ(shardwire_client_create(registry.address().c_str(), &options, &client), SHARDWIRE_OK);
    for (const DType dtype : kAllDTypes) {
      const std::string name(to_string(dtype));
      shardwire_key_info info{.struct_size = sizeof info};
      EXPECT_EQ(shardwire_info(client, name.c_str(), nullptr, &info), SHARDWIRE_OK);
      EXPECT_EQ(info.dtype, name);
      const TensorView out = allocate_tensor({2}, dtype);
      const shardwire_part part{sizeof part, name.c_str(), out.data,
                                info.dtype,  info.dims,    info.shape};
      EXPECT_EQ(shardwire_get(client, &part, 1, nullptr, nullptr), SHARDWIRE_OK) << name;
    }
    shardwire_client_destroy(client);
  }
}

}  // namespace
}  // namespace shardwire::test
