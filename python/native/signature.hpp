#pragma once

#include <nanobind/nanobind.h>

namespace shardwire::python {

/// The loops of `_tensors/signature.py` that visit every submodule and tensor in each call.
void bind_signature(nanobind::module_& module);

}  // namespace shardwire::python
