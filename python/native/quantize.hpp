// Block FP8: its settings, and a Python function as its collective.
#pragma once

#include <optional>

#include "python/native/events.hpp"
#include "shardwire/quantize.hpp"

namespace shardwire::python {

/// `function` reduces a bytearray of int32 in place.
AllReduceMax all_reduce_of(const std::optional<nb::callable>& function);

void bind_quantize(nb::module_& module);

}  // namespace shardwire::python
