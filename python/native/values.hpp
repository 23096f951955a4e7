// Tensors, slices and results as they cross between the package and the engine.
#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include <nanobind/nanobind.h>

#include "python/native/interpreter.hpp"
#include "shardwire/client.hpp"

namespace shardwire::python {

/// A dense tensor that the engine allocated.
using Memory = Owned<Value>;

/// The GPU and the handle of each stream, as the package's `native_streams` gives them.
using Streams = std::vector<std::pair<int, std::uintptr_t>>;
CudaStreams streams_of(const Streams& streams);

template <class Item>
nb::tuple tuple_of(const std::vector<Item>& items) {
  return nb::tuple(nb::cast(items));
}

/// Bytes that are not UTF-8 become escapes.
nb::str text(std::string_view bytes);

/// The fields of the package's class of the same name.
nb::dict to_python(const Report& report);
nb::dict to_python(const KeyInfo& info);
/// Each key with its type's name and its shape.
nb::list to_python(const KeyTypes& keys);
/// Each key with its tensor as `Memory`.
nb::list to_python(const std::vector<Part>& parts);
nb::tuple to_python(const std::vector<std::string>& keys);
/// The values as `Memory`, and the report.
nb::tuple to_python(Fetched fetched);

void bind_values(nb::module_& module);

}  // namespace shardwire::python
