#include "capi/parts.hpp"

#include "capi/handles.hpp"
#include "capi/slices.hpp"

namespace shardwire::capi {
namespace {

Device device_named(const char* name) {
  return name != nullptr ? Device::parse(name) : Device{};
}

DType dtype_named(const char* name) {
  return parse_dtype(required_text(name, "dtype"));
}

std::shared_ptr<void> retained(const shardwire_owner& owner) {
  if (owner.retain == nullptr || owner.release == nullptr) {
    invalid("an `owner` needs both `retain` and `release`");
  }
  owner.retain(owner.context);
  // The context may be NULL, and a null pointer would pass for no owner.
  const std::shared_ptr<void> held(owner.context, owner.release);
  return std::make_shared<std::shared_ptr<void>>(held);
}

TensorView to_tensor(const shardwire_part& given) {
  TensorView tensor{.data = given.data, .dtype = dtype_named(given.dtype)};
  tensor.shape = to_shape(given.shape, given.dims, "shape");
  if (given.strides != nullptr) tensor.strides = to_shape(given.strides, given.dims, "strides");
  tensor.properties = {
      static_cast<MemoryFormat>(choice_of(given.memory_format, kMemoryFormats, "memory_format")),
      given.requires_grad, given.pinned};
  const shardwire_tracking words = read_struct(given.tracking);
  tensor.tracking = {words.storage, words.storage_data, words.storage_bytes, words.storage_writes,
                     words.tensor_writes};
  if (given.owner != nullptr) tensor.owner = retained(*given.owner);
  return tensor;
}

Part without_tensor(const shardwire_part& given) {
  Part part;
  part.key = required_text(given.key, "key");
  std::size_t dims = given.dims;
  if (given.slice != nullptr) {
    if (given.offsets != nullptr) invalid("'{}' has both `offsets` and a `slice`", part.key);
    const shardwire_slice slice = read_struct(given.slice);
    part.slice = to_slice(slice);
    if (slice.dims == 0 && dims != 0 && given.global_shape != nullptr &&
        slice.kind != SHARDWIRE_SLICE_FLAT) {
      invalid("the slice of '{}' needs `dims`, the length of `global_shape`", part.key);
    }
    dims = slice.dims;
  } else if (given.offsets != nullptr) {
    Shape offsets = to_shape(given.offsets, dims, "offsets");
    part.slice = Slice{std::move(offsets), to_shape(given.shape, dims, "shape")};
  }
  if (given.global_shape != nullptr) {
    part.global_shape = to_shape(given.global_shape, dims, "global_shape");
  }
  part.snapshot = given.snapshot;
  part.temporary = given.temporary;
  part.fallback_key = optional_text(given.fallback_key);
  part.whole_layer = given.whole_layer;
  part.staged = given.staged;
  return part;
}

shardwire_tensor value_to_c(const Value& value, Arena& arena) {
  const TensorView& tensor = value.tensor;
  return {.data = tensor.data,
          .dtype = arena.text(to_string(tensor.dtype)),
          .dims = tensor.shape.size(),
          .shape = tensor.shape.data(),
          .strides = tensor.strides.empty() ? nullptr : tensor.strides.data(),
          .memory_format = kMemoryFormats.at(static_cast<int>(tensor.properties.memory_format)),
          .version = value.version,
          .requires_grad = tensor.properties.requires_grad,
          .pinned = tensor.properties.pinned,
          .is_bytes = value.kind == ValueKind::Bytes};
}

}  // namespace

std::vector<shardwire_part> read_parts(const shardwire_part* first, std::size_t count) {
  if (count == 0) return {};
  const std::size_t step = checked_struct_size(&required(first, "parts"));
  std::vector<shardwire_part> parts;
  parts.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    const void* element = reinterpret_cast<const char*>(first) + (i * step);
    if (checked_struct_size(element) != step) invalid("the parts differ in their `struct_size`");
    parts.push_back(read_struct(static_cast<const shardwire_part*>(element)));
  }
  return parts;
}

Part to_part(const shardwire_part& given) {
  Part part = without_tensor(given);
  if (!given.staged) {
    part.tensor = to_tensor(given);
  } else if (given.data != nullptr) {
    invalid("'{}' is staged, so it must have no `data`", part.key);
  }
  return part;
}

std::vector<Part> to_parts(const shardwire_part* first, std::size_t count) {
  std::vector<Part> parts;
  for (const shardwire_part& given : read_parts(first, count)) parts.push_back(to_part(given));
  return parts;
}

std::vector<Request> to_requests(const shardwire_part* first, std::size_t count) {
  std::vector<Request> requests;
  for (const shardwire_part& given : read_parts(first, count)) {
    const Part part = without_tensor(given);
    if (part.staged) invalid("cannot read '{}': only a subscription takes a staged part", part.key);
    Request request{part.key, part.slice, {}, part.global_shape};
    request.device = device_named(given.device);
    if (given.data != nullptr || given.dtype != nullptr) request.out = to_tensor(given);
    requests.push_back(std::move(request));
  }
  return requests;
}

shardwire_part part_to_c(const Part& part, Arena& arena) {
  const TensorView& tensor = part.tensor;
  const std::size_t dims = (part.global_shape ? *part.global_shape : tensor.shape).size();
  return {.key = part.key.c_str(),
          .data = tensor.data,
          .dtype = arena.text(to_string(tensor.dtype)),
          .dims = tensor.shape.size(),
          .shape = tensor.shape.data(),
          .strides = tensor.strides.empty() ? nullptr : tensor.strides.data(),
          .global_shape = part.global_shape ? part.global_shape->data() : nullptr,
          .slice = &arena.keep(Arena::sized(slice_to_c(part.slice, dims, arena)))};
}

shardwire_values values_to_c(const std::vector<Value>& values, Arena& arena) {
  return {.tensors = arena.list(values, value_to_c), .count = values.size()};
}

// These are the header's functions, but inside a namespace GCC overlooks its SHARDWIRE_API.
#pragma GCC visibility push(default)
extern "C" {

shardwire_status shardwire_element_size(const char* dtype, size_t* size) {
  return guarded([&] { required(size, "size") = element_size(dtype_named(dtype)); });
}

shardwire_status shardwire_device_of(const void* data, int* device) {
  return guarded([&] { required(device, "device") = device_of(data).cuda_index; });
}

shardwire_status shardwire_allocate_tensor(const char* dtype, size_t dims, const int64_t* shape,
                                           const char* device, const shardwire_tensor** tensor) {
  return guarded([&] {
    auto& result = required(tensor, "tensor");
    result = hand_over(Value{allocate_tensor(to_shape(shape, dims, "shape"), dtype_named(dtype),
                                             device_named(device))},
                       value_to_c);
  });
}

shardwire_status shardwire_volume_empty(shardwire_volume* volume, const char* dtype, size_t dims,
                                        const int64_t* shape, const char* device,
                                        const shardwire_tensor** tensor) {
  return guarded([&] {
    auto& result = required(tensor, "tensor");
    Volume& owner = required(volume, "volume").object;
    result = hand_over(Value{owner.empty(to_shape(shape, dims, "shape"), dtype_named(dtype),
                                         device_named(device))},
                       value_to_c);
  });
}

void shardwire_tensor_destroy(const shardwire_tensor* tensor) {
  take_back(tensor);
}

void shardwire_values_destroy(const shardwire_values* values) {
  take_back(values);
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace shardwire::capi
