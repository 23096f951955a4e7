#include "python/native/quantize.hpp"

#include <cstring>
#include <string>
#include <vector>

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "engine/quantize/quantized_keys.hpp"
#include "python/native/interpreter.hpp"

namespace shardwire::python {

AllReduceMax all_reduce_of(const std::optional<nb::callable>& function) {
  if (!function) return nullptr;
  return [function = keep(*function)](std::span<std::int32_t> numbers) {
    run_in_python([&] {
      // A copy, since a collective that is interrupted goes on writing to it.
      const nb::bytearray copy(numbers.data(), numbers.size_bytes());
      nb::handle(function.get())(copy);
      std::memcpy(numbers.data(), copy.data(), numbers.size_bytes());
    });
  };
}

void bind_quantize(nb::module_& module) {
  using Patterns = std::vector<std::string>;
  nb::class_<BlockFP8>(module, "BlockFP8")
      .def("__init__",
           [](BlockFP8* self, const Patterns& keys, const Patterns& exclude, std::int64_t rows,
              std::int64_t columns, float eps, bool ue8m0) {
             const auto scale = ue8m0 ? BlockFP8::Scale::Ue8m0 : BlockFP8::Scale::Float32;
             BlockFP8 settings{keys, exclude, {rows, columns}, eps, scale};
             engine::check_settings(settings);
             new (self) BlockFP8(std::move(settings));
           })
      .def("matches", [](const BlockFP8& self, const std::string& key, const Shape& shape,
                         const std::string& dtype) {
        return engine::is_chosen(self, key, {ValueKind::Tensor, parse_dtype(dtype), shape});
      });
}

}  // namespace shardwire::python
