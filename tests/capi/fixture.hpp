#pragma once

#include <string>
#include <utility>
#include <vector>

#include <gtest/gtest.h>

#include "shardwire/shardwire.h"
#include "tests/support/tensors.hpp"

namespace shardwire::test {

inline ::testing::AssertionResult ends_with(shardwire_status expected, shardwire_status status,
                                            const std::string& word = "") {
  const std::string message = shardwire_error_message();
  if (status == expected && message.find(word) != std::string::npos) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << shardwire_status_name(status) << ": " << message;
}

inline ::testing::AssertionResult ok(shardwire_status status) {
  return ends_with(SHARDWIRE_OK, status);
}

inline std::string take_bytes(shardwire_bytes* bytes) {
  std::string text(shardwire_bytes_data(bytes), shardwire_bytes_size(bytes));
  shardwire_bytes_destroy(bytes);
  return text;
}

inline ::testing::AssertionResult refused(shardwire_status status, const std::string& word) {
  return ends_with(SHARDWIRE_INVALID_ARGUMENT, status, word);
}

/// A part, and the structs that describe it to C.
struct Described {
  explicit Described(Part given) : part(std::move(given)) {
    slice.dims = part.global_shape->size();
    if (const auto* box = std::get_if<Slice>(&part.slice)) {
      slice.kind = SHARDWIRE_SLICE_BOX;
      slice.offsets = box->offsets.data();
      slice.shape = box->shape.data();
    } else if (const auto* flat = std::get_if<FlatSlice>(&part.slice)) {
      slice.kind = SHARDWIRE_SLICE_FLAT;
      slice.start = flat->start;
      slice.stop = flat->stop;
    } else if (const auto* mesh = std::get_if<MeshSlice>(&part.slice)) {
      for (const Placement& each : mesh->placements) names.push_back(to_string(each));
      for (const std::string& name : names) placements.push_back(name.c_str());
      slice.kind = SHARDWIRE_SLICE_MESH;
      slice.mesh_dims = mesh->mesh.size();
      slice.mesh = mesh->mesh.data();
      slice.placements = placements.data();
      slice.coordinate = mesh->coordinate.data();
    }
  }
  Described(const Described&) = delete;
  Described& operator=(const Described&) = delete;

  Part part;
  std::string dtype{to_string(part.tensor.dtype)};
  std::vector<std::string> names;
  std::vector<const char*> placements;
  shardwire_slice slice{.struct_size = sizeof slice};
  shardwire_part c{.struct_size = sizeof c,
                   .key = part.key.c_str(),
                   .data = part.tensor.data,
                   .dtype = dtype.c_str(),
                   .dims = part.tensor.shape.size(),
                   .shape = part.tensor.shape.data(),
                   .global_shape = part.global_shape->data(),
                   .slice = &slice};
};

class FromC : public ::testing::Test {
 public:
  void SetUp() override {
    const shardwire_options options{.struct_size = sizeof options, .transports = "tcp, local"};
    ASSERT_TRUE(ok(shardwire_registry_create(nullptr, &registry)));
    ASSERT_TRUE(ok(shardwire_volume_create(shardwire_registry_address(registry), {}, &volume)));
    ASSERT_TRUE(
        ok(shardwire_client_create(shardwire_registry_address(registry), &options, &client)));
  }
  void TearDown() override {
    shardwire_registry_destroy(registry);
    shardwire_volume_destroy(volume);
    shardwire_client_destroy(client);
  }

  shardwire_registry* registry = nullptr;
  shardwire_volume* volume = nullptr;
  shardwire_client* client = nullptr;
};

}  // namespace shardwire::test
