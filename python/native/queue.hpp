#pragma once

#include <nanobind/nanobind.h>

namespace shardwire::python {

void bind_queue(nanobind::module_& module);

}  // namespace shardwire::python
