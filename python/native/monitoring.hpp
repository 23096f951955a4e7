// Surveys and metrics as they cross between the package and the engine.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include "python/native/interpreter.hpp"
#include "shardwire/metrics.hpp"
#include "shardwire/survey.hpp"

namespace shardwire::python {

/// The fields of the package's classes, in their order.
nb::tuple to_python(const Survey& survey);
nb::list to_python(const Metrics& metrics);

template <class Self>
void bind_meters(nb::class_<Self>& type) {
  type.def("counters", [](const Self& self) { return in_engine([&] { return self->counters(); }); })
      .def("metrics", [](const Self& self, const Labels& labels) {
        return to_python(in_engine([&] { return self->metrics(labels); }));
      });
}

void bind_monitoring(nb::module_& module);

}  // namespace shardwire::python
