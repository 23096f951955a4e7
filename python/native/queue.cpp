// An Endpoint's Queue. A post makes no Python object for a block.

#include "python/native/queue.hpp"

#include <array>
#include <bit>
#include <optional>
#include <string_view>

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "core/immovable.hpp"
#include "python/native/interpreter.hpp"
#include "python/native/values.hpp"
#include "shardwire/endpoint.hpp"

namespace shardwire::python {
namespace {

/// An int, or a contiguous buffer of 64-bit integers, which it holds. Anything else is a TypeError,
/// upon which the package converts it.
class IntegerColumn : Immovable {
 public:
  explicit IntegerColumn(nb::handle given) {
    if (PyLong_CheckExact(given.ptr())) {
      if (!nb::try_cast(given, single_)) throw nb::type_error();
      return;
    }
    if (PyObject_GetBuffer(given.ptr(), &buffer_, PyBUF_ND | PyBUF_FORMAT) != 0) {
      PyErr_Clear();
      throw nb::type_error();
    }
    const std::string_view format = buffer_.format != nullptr ? buffer_.format : "B";
    if (buffer_.ndim > 1 || buffer_.itemsize != sizeof single_ ||
        (format != "l" && format != "q") ||
        std::bit_cast<std::uintptr_t>(buffer_.buf) % sizeof single_ != 0) {
      PyBuffer_Release(&buffer_);
      throw nb::type_error();
    }
    entries_ = {static_cast<const std::int64_t*>(buffer_.buf), buffer_.len / sizeof single_};
  }
  ~IntegerColumn() {
    if (buffer_.obj != nullptr) PyBuffer_Release(&buffer_);
  }

  [[nodiscard]] std::span<const std::int64_t> entries() const { return entries_; }

 private:
  std::int64_t single_ = 0;
  Py_buffer buffer_{};
  std::span<const std::int64_t> entries_{&single_, 1};
};

std::uint64_t post_blocks(const Owned<Queue>& self, bool writes, nb::handle local_offsets,
                          nb::handle remote_offsets, nb::handle lengths, nb::handle local_regions,
                          nb::handle remote_regions, const std::optional<nb::bytes>& notify,
                          const std::optional<Streams>& streams) {
  const std::array columns = {IntegerColumn(local_offsets), IntegerColumn(remote_offsets),
                              IntegerColumn(lengths), IntegerColumn(local_regions),
                              IntegerColumn(remote_regions)};
  const Blocks blocks{columns[0].entries(), columns[1].entries(), columns[2].entries(),
                      columns[3].entries(), columns[4].entries()};
  std::optional<std::string_view> message;
  if (notify) message.emplace(notify->c_str(), notify->size());
  const CudaStreams waited_for = streams ? streams_of(*streams) : CudaStreams();
  return in_engine([&] {
    return writes ? self->write(blocks, message, waited_for)
                  : self->read(blocks, message, waited_for);
  });
}

/// Each completion as its post's number, and None or its error's code, text and `partial`.
nb::list poll_queue(const Owned<Queue>& self, double timeout) {
  std::array<Completion, kDefaultQueueDepth> completions;
  const std::size_t count = in_engine([&] { return self->poll(completions, Seconds(timeout)); });
  nb::list taken;
  for (const auto& [post, error] : std::span(completions).first(count)) {
    nb::object failure = nb::none();
    if (error) {
      failure =
          nb::make_tuple(text(to_string(error->code())), text(error->what()), error->partial());
    }
    taken.append(nb::make_tuple(post, failure));
  }
  return taken;
}

}  // namespace

void bind_queue(nb::module_& module) {
  module.attr("DEFAULT_QUEUE_DEPTH") = kDefaultQueueDepth;
  using Self = Owned<Queue>;
  nb::class_<Self>(module, "Queue")
      .def("post", &post_blocks, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none(), nb::arg().none())
      .def("poll", &poll_queue)
      .def("wait", [](const Self& self) { in_engine([&] { self->wait(); }); })
      .def("fd", [](const Self& self) { return in_engine([&] { return self->fd(); }); })
      .def("cancel", [](const Self& self) { self.close(&Queue::cancel); })
      .def("transport", [](const Self& self) { return self->transport(); })
      .def("close", [](const Self& self) { self.close(&Queue::close); });
}

}  // namespace shardwire::python
