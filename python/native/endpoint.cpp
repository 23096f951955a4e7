// The Endpoint and its handles, with positional arguments.

#include "python/native/endpoint.hpp"

#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "core/tensor/tensor.hpp"
#include "layout/copies.hpp"
#include "python/native/interpreter.hpp"
#include "python/native/monitoring.hpp"
#include "python/native/queue.hpp"
#include "python/native/values.hpp"
#include "shardwire/endpoint.hpp"

namespace shardwire::python {
namespace {

using Triple = std::tuple<std::int64_t, std::int64_t, std::int64_t>;
using CopyFields = std::tuple<std::int64_t, std::int64_t, std::int64_t, std::vector<Triple>>;
using CopyGroups = std::vector<std::tuple<Owned<Region>*, RemoteRegion, std::vector<CopyFields>>>;

std::string string_of(const nb::bytes& bytes) {
  return {bytes.c_str(), bytes.size()};
}

nb::bytes bytes_of(const std::string& bytes) {
  return nb::bytes(bytes.data(), bytes.size());
}

/// Peers may use all of a region, so it takes in no bytes that are not the tensor's.
Region register_view(Endpoint& endpoint, const TensorView& view, bool writable, bool constant) {
  const Shape strides = byte_strides(view);
  const StridedCopy bytes = layout::copy_between(
      view.shape, static_cast<std::int64_t>(element_size(view.dtype)), strides, strides);
  if (!bytes.loops.empty() || bytes.source_offset != 0) {
    invalid(
        "the tensor is not contiguous; register the one that it is a view of, and give "
        "StridedCopy values");
  }
  const RegionOptions options{writable, view.owner};
  if (!constant) return endpoint.register_memory(view.data, bytes.run_length, options);
  return endpoint.register_memory(static_cast<const void*>(view.data), bytes.run_length, options);
}

std::vector<RegionCopies> region_copies(const CopyGroups& groups) {
  std::vector<RegionCopies> all;
  all.reserve(groups.size());
  for (const auto& [local, remote, copies] : groups) {
    RegionCopies group{*local->operator->(), remote};
    group.copies.reserve(copies.size());
    for (const auto& [source, destination, length, loops] : copies) {
      group.copies.push_back({source, destination, length});
      for (const auto& [count, source_stride, destination_stride] : loops) {
        group.copies.back().loops.push_back({count, source_stride, destination_stride});
      }
    }
    all.push_back(std::move(group));
  }
  return all;
}

void bind_regions(nb::module_& module) {
  using Self = Owned<Region>;
  nb::class_<Self>(module, "Region")
      .def("descriptor", [](const Self& self) { return bytes_of(self->descriptor()); })
      .def("size", [](const Self& self) { return self->size(); })
      .def("writable", [](const Self& self) { return self->writable(); })
      .def("device", [](const Self& self) { return to_string(self->device()); })
      .def("close", [](const Self& self) { self.close(&Region::close); });
  nb::class_<RemoteRegion>(module, "RemoteRegion")
      .def("size", &RemoteRegion::size)
      .def("writable", &RemoteRegion::writable)
      .def("address", &RemoteRegion::address);
}

void bind_batch(nb::module_& module) {
  nb::class_<PostOptions>(module, "PostOptions")
      .def("__init__", [](PostOptions* self, const std::optional<nb::bytes>& notify, double timeout,
                          const Streams& streams) {
        new (self) PostOptions{notify ? std::optional(string_of(*notify)) : std::nullopt,
                               Seconds(timeout), streams_of(streams)};
      });
  using Self = Owned<Batch>;
  nb::class_<Self>(module, "Batch")
      .def("post",
           [](const Self& self, const PostOptions& options) {
             return in_engine([&] { return Owned(self->post(options)); });
           })
      .def("run",
           [](const Self& self, const PostOptions& options) {
             return to_python(in_engine([&] { return self->run(options); }));
           })
      .def("close", [](const Self& self) { self.close(&Batch::close); });
}

}  // namespace

void bind_endpoint(nb::module_& module) {
  module.attr("DEFAULT_NOTIFICATION_BYTES") = kDefaultNotificationBytes;
  bind_regions(module);
  bind_batch(module);
  bind_queue(module);
  using Self = Owned<Endpoint>;
  nb::class_<Self> endpoint(module, "Endpoint");
  endpoint
      .def("__init__",
           [](Self* self, const TransportOptions& transport, const std::string& listen,
              std::int64_t notification_bytes, double spin) {
             const EndpointOptions options{transport, listen, notification_bytes, Seconds(spin)};
             new (self) Self(in_engine([&] { return Self(Endpoint(options)); }));
           })
      .def("register_memory",
           [](const Self& self, const TensorView& view, bool writable, bool constant) {
             return in_engine([&] {
               return Owned(register_view(*self.operator->(), view, writable, constant));
             });
           })
      .def("import_region",
           [](const Self& self, const nb::bytes& descriptor) {
             return self->import_region(string_of(descriptor));
           })
      .def("prepare",
           [](const Self& self, const CopyGroups& groups, bool write, const std::string& method,
              double timeout) {
             const PrepareOptions options{parse_method(method), Seconds(timeout)};
             return in_engine([&] {
               const std::vector<RegionCopies> copies = region_copies(groups);
               return Owned(write ? self->prepare_write(copies, options)
                                  : self->prepare_read(copies, options));
             });
           })
      .def("prepare_queue",
           [](const Self& self, const std::vector<Owned<Region>*>& local,
              const std::vector<RemoteRegion>& remote, std::size_t depth, double timeout) {
             std::vector<Region> regions;
             regions.reserve(local.size());
             for (const Owned<Region>* region : local) regions.push_back(*region->operator->());
             return in_engine([&] {
               return Owned(self->prepare_queue(regions, remote, {depth, Seconds(timeout)}));
             });
           })
      .def("notify",
           [](const Self& self, const std::string& address, const nb::bytes& message,
              double timeout) {
             const std::string bytes = string_of(message);
             in_engine([&] { self->notify(address, bytes, Seconds(timeout)); });
           })
      .def("notifications",
           [](const Self& self, double timeout) {
             const auto taken = in_engine([&] { return self->notifications(Seconds(timeout)); });
             nb::list pairs;
             for (const auto& [sender, message] : taken) {
               pairs.append(nb::make_tuple(text(sender), bytes_of(message)));
             }
             return pairs;
           })
      .def("notification_fd", [](const Self& self) { return self->notification_fd(); })
      .def("address", [](const Self& self) { return self->address(); })
      .def("close", [](const Self& self) { self.close(&Endpoint::close); });
  bind_meters(endpoint);
}

}  // namespace shardwire::python
