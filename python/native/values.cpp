#include "python/native/values.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "gpu/devices.hpp"

namespace shardwire::python {
namespace {

using ForeignArray = nb::ndarray<nb::ro>;

nb::dict fields_of(const Traffic& traffic) {
  nb::dict fields;
  fields["transport"] = traffic.transport;
  fields["method"] = traffic.method;
  fields["useful_bytes"] = traffic.useful_bytes;
  fields["wire_bytes"] = traffic.wire_bytes;
  fields["operations"] = traffic.operations;
  fields["staging_bytes"] = traffic.staging_bytes;
  fields["nics"] = traffic.nics;
  fields["peer_nics"] = traffic.peer_nics;
  return fields;
}

Traffic traffic_of(nb::handle traffic) {
  const auto name = [&](const char* field) { return nb::cast<std::string>(traffic.attr(field)); };
  const auto count = [&](const char* field) {
    return nb::cast<std::uint64_t>(traffic.attr(field));
  };
  return {name("transport"),   name("method"),         count("useful_bytes"), count("wire_bytes"),
          count("operations"), count("staging_bytes"), name("nics"),          name("peer_nics")};
}

/// Takes the package's Report.
std::string explain_report(nb::handle given) {
  Report report{traffic_of(given)};
  for (const nb::handle source : nb::tuple(given.attr("sources"))) {
    report.sources.push_back({traffic_of(source), nb::cast<std::string>(source.attr("source"))});
  }
  report.slowest_source = nb::cast<std::string>(given.attr("slowest_source"));
  report.slowest_bytes_per_second = nb::cast<double>(given.attr("slowest_bytes_per_second"));
  return explain(report);
}

/// Takes over a DLPack capsule. The result's "owner" keeps the memory alive.
nb::dict import_dlpack(nb::handle capsule) {
  ForeignArray array;
  nb::ndarray<> writable;
  if (nb::try_cast(capsule, writable, false)) {
    array = ForeignArray(writable);
  } else if (!nb::try_cast(capsule, array, false)) {
    invalid("__dlpack__ did not give an unused capsule of DLPack 0 or 1");
  }
  nb::dict fields;
  fields["address"] = std::bit_cast<std::uintptr_t>(array.data());
  fields["type"] = nb::make_tuple(array.dtype().code, array.dtype().bits, array.dtype().lanes);
  fields["shape"] = tuple_of(Shape(array.shape_ptr(), array.shape_ptr() + array.ndim()));
  fields["strides"] = tuple_of(Shape(array.stride_ptr(), array.stride_ptr() + array.ndim()));
  fields["writable"] = writable.is_valid();
  fields["owner"] = nb::capsule(new ForeignArray(std::move(array)), [](void* held) noexcept {
    delete static_cast<ForeignArray*>(held);
  });
  return fields;
}

nb::object export_array(const Memory& memory, const Shape& shape, const Shape& strides,
                        nb::dlpack::dtype type) {
  const std::vector<std::size_t> sizes(shape.begin(), shape.end());
  // Consumers take a null pointer for an error, even with no elements behind it.
  alignas(64) static std::byte nothing{};
  void* data = memory->tensor.data != nullptr ? memory->tensor.data : &nothing;
  const Device device = device_of(data);
  return nb::cast(
      nb::ndarray<nb::array_api>(data, sizes.size(), sizes.data(), nb::find(memory),
                                 strides.empty() ? nullptr : strides.data(), type,
                                 device.is_gpu() ? nb::device::cuda::value : nb::device::cpu::value,
                                 std::max(device.cuda_index, 0)));
}

void bind_memory(nb::module_& module) {
  nb::class_<Memory>(module, "Memory")
      .def_prop_ro("dtype", [](const Memory& self) { return text(to_string(self->tensor.dtype)); })
      .def_prop_ro("shape", [](const Memory& self) { return self->tensor.shape; })
      .def_prop_ro("strides", [](const Memory& self) { return self->tensor.strides; })
      .def_prop_ro("requires_grad",
                   [](const Memory& self) { return self->tensor.properties.requires_grad; })
      .def_prop_ro("pinned", [](const Memory& self) { return self->tensor.properties.pinned; })
      .def_prop_ro("is_bytes", [](const Memory& self) { return self->kind == ValueKind::Bytes; })
      .def_prop_ro("version", [](const Memory& self) { return self->version; })
      .def(
          "raw",
          [](const Memory& self) {
            return export_array(self, {self->tensor.num_bytes()}, {}, nb::dtype<std::uint8_t>());
          },
          nb::sig("def raw(self) -> typing.Any"))
      .def("typed", [](const Memory& self, std::uint8_t code, std::uint8_t bits,
                       std::uint16_t lanes) {
        return export_array(self, self->tensor.shape, self->tensor.strides, {code, bits, lanes});
      });
}

void bind_slices(nb::module_& module) {
  nb::class_<Whole>(module, "Whole").def(nb::init<>());
  nb::class_<Slice>(module, "Slice").def(nb::init<Shape, Shape>());
  nb::class_<FlatSlice>(module, "FlatSlice").def(nb::init<std::int64_t, std::int64_t>());
  nb::class_<MeshSlice>(module, "MeshSlice")
      .def("__init__", [](MeshSlice* self, Shape mesh, const std::vector<std::string>& names,
                          Shape coordinate) {
        std::vector<Placement> placements;
        placements.reserve(names.size());
        for (const std::string& name : names) placements.push_back(Placement::parse(name));
        new (self) MeshSlice{std::move(mesh), std::move(placements), std::move(coordinate)};
      });
  module.def("placement_name",
             [](const std::string& name) { return to_string(Placement::parse(name)); });
  module.def("local_shape", local_shape);
}

/// The addresses of the words in `Tracking`, and the storage's size.
using TrackingFields = std::tuple<std::uintptr_t, std::int64_t, std::uintptr_t, std::uintptr_t>;

Tracking tracking_of(const TrackingFields& fields) {
  const auto [storage, bytes, storage_writes, tensor_writes] = fields;
  const auto* word = std::bit_cast<const void* const*>(storage);
  return {word, word != nullptr ? *word : nullptr, bytes,
          std::bit_cast<std::uint32_t*>(storage_writes),
          std::bit_cast<std::uint32_t*>(tensor_writes)};
}

/// Words in memory that the caller keeps alive, and what they held at first.
struct WordWatch {
  std::vector<std::pair<const std::uint64_t*, std::uint64_t>> words;
};

void bind_parts(nb::module_& module) {
  module.def("read_word",
             [](std::uintptr_t address) { return *std::bit_cast<const std::uint64_t*>(address); });
  nb::class_<TensorView>(module, "View")
      .def("__init__", [](TensorView* self, std::uintptr_t address, const std::string& dtype,
                          Shape shape, Shape strides, MemoryFormat format, bool requires_grad,
                          bool pinned, nb::handle owner, const TrackingFields& tracking) {
        const DType type = parse_dtype(dtype);
        new (self) TensorView{
            std::bit_cast<void*>(address),   type,        std::move(shape),     std::move(strides),
            {format, requires_grad, pinned}, keep(owner), tracking_of(tracking)};
      });
  nb::class_<Part>(module, "Part")
      .def("__init__", [](Part* self, std::string key, const TensorView& view, AnySlice slice,
                          std::optional<Shape> global_shape, bool snapshot, bool temporary,
                          std::string fallback_key, bool whole_layer) {
        new (self) Part{std::move(key), view,      std::move(slice),        std::move(global_shape),
                        snapshot,       temporary, std::move(fallback_key), whole_layer};
      });
  module.def("staged_part", [](std::string key, AnySlice slice, std::optional<Shape> global_shape) {
    return Part{.key = std::move(key),
                .slice = std::move(slice),
                .global_shape = std::move(global_shape),
                .staged = true};
  });
  nb::class_<WordWatch>(module, "WordWatch")
      .def("__init__",
           [](WordWatch* self, const std::vector<std::uintptr_t>& addresses) {
             new (self) WordWatch;
             for (const std::uintptr_t address : addresses) {
               const auto* word = std::bit_cast<const std::uint64_t*>(address);
               self->words.emplace_back(word, *word);
             }
           })
      .def("has_changed", [](const WordWatch& self) {
        return std::ranges::any_of(self.words,
                                   [](const auto& word) { return *word.first != word.second; });
      });
}

}  // namespace

CudaStreams streams_of(const Streams& streams) {
  CudaStreams named;
  named.reserve(streams.size());
  for (const auto& [gpu, handle] : streams) named.push_back({{gpu}, std::bit_cast<void*>(handle)});
  return named;
}

nb::str text(std::string_view bytes) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size is given.
  PyObject* decoded = PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "backslashreplace");
  if (decoded == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(decoded);
}

nb::dict to_python(const Report& report) {
  nb::list sources;
  for (const SourceTraffic& traffic : report.sources) {
    const nb::dict source = fields_of(traffic);
    source["source"] = traffic.source;
    source["seconds"] = traffic.seconds.count();
    sources.append(source);
  }
  nb::dict fields = fields_of(report);
  fields["version"] = report.version;
  fields["wait_seconds"] = report.wait_seconds.count();
  fields["plan_seconds"] = report.plan_seconds.count();
  fields["transfer_seconds"] = report.transfer_seconds.count();
  fields["sources"] = sources;
  fields["missing_keys"] = tuple_of(report.missing_keys);
  fields["unread_keys"] = tuple_of(report.unread_keys);
  fields["run"] = report.run;
  fields["run_revision"] = report.run_revision;
  fields["failovers"] = report.failovers;
  fields["staged_bytes"] = report.staged_bytes;
  fields["slowest_source"] = report.slowest_source;
  fields["slowest_bytes_per_second"] = report.slowest_bytes_per_second;
  return fields;
}

nb::dict to_python(const KeyInfo& info) {
  constexpr std::array kFormats = {"contiguous", "channels_last", "preserve"};
  nb::list shards;
  for (const ShardInfo& shard : info.shards) {
    shards.append(nb::make_tuple(shard.volume, shard.slice, tuple_of(shard.local_shape)));
  }
  nb::dict fields;
  fields["key"] = text(info.key);
  fields["kind"] = info.kind == ValueKind::Bytes ? "bytes" : "tensor";
  fields["dtype"] = text(to_string(info.dtype));
  fields["shape"] = tuple_of(info.shape);
  fields["memory_format"] = kFormats.at(static_cast<std::size_t>(info.properties.memory_format));
  fields["requires_grad"] = info.properties.requires_grad;
  fields["pinned"] = info.properties.pinned;
  fields["version"] = info.version;
  fields["shards"] = shards;
  fields["missing"] = text(info.missing);
  return fields;
}

nb::list to_python(const KeyTypes& keys) {
  nb::list listed;
  for (const auto& [key, type] : keys) {
    listed.append(nb::make_tuple(text(key), text(to_string(type.dtype)), tuple_of(type.shape)));
  }
  return listed;
}

nb::list to_python(const std::vector<Part>& parts) {
  nb::list listed;
  for (const Part& part : parts)
    listed.append(nb::make_tuple(text(part.key), Memory(Value{part.tensor})));
  return listed;
}

nb::tuple to_python(const std::vector<std::string>& keys) {
  return tuple_of(keys);
}

nb::tuple to_python(Fetched fetched) {
  nb::list values;
  for (Value& value : fetched.values) values.append(Memory(std::move(value)));
  return nb::make_tuple(values, to_python(fetched.report));
}

void bind_values(nb::module_& module) {
  nb::enum_<MemoryFormat>(module, "MemoryFormat")
      .value("CONTIGUOUS", MemoryFormat::Contiguous)
      .value("CHANNELS_LAST", MemoryFormat::ChannelsLast)
      .value("PRESERVE", MemoryFormat::Preserve);
  bind_slices(module);
  bind_parts(module);
  bind_memory(module);
  module.def("explain", explain_report);
  module.def("import_dlpack", import_dlpack);
  module.def("parse_device",
             [](const std::string& name) { return Device::parse(name).cuda_index; });
  module.def("start_gpu_driver", [] { gpu::devices(); });
  module.def("is_on_gpu", [](std::uintptr_t address) {
    return device_of(std::bit_cast<const void*>(address)).is_gpu();
  });
  module.def("dtype_name",
             [](const std::string& name) { return text(to_string(parse_dtype(name))); });
}

}  // namespace shardwire::python
