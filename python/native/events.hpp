// How engine threads reach Python without taking the GIL, which could deadlock them or, at exit,
// end them. They leave events here, and a thread of the package collects them.
#pragma once

#include <memory>

#include <nanobind/nanobind.h>

namespace shardwire::python {

namespace nb = nanobind;

/// A Python object that any thread may drop, at any time.
using Reference = std::shared_ptr<PyObject>;

/// Needs the GIL.
Reference keep(nb::handle object);
/// Lets go of the objects whose references were dropped. Needs the GIL.
void release_dropped();
/// Has the package's thread call `function`.
void call_later(Reference function);

void bind_events(nb::module_& module);

}  // namespace shardwire::python
