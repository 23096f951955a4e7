#include "core/dtype.hpp"

#include "core/fail.hpp"
#include "core/text.hpp"

namespace shardwire {
namespace {

struct Traits {
  std::string_view name;
  std::string_view short_name;
  std::string_view alias;
  std::size_t size;
  bool floating;
};

constexpr std::array<Traits, kAllDTypes.size()> kTraits = {{
    {"bool", "bool", "bool", 1, false},
    {"uint8", "u8", "byte", 1, false},
    {"int8", "i8", "i8", 1, false},
    {"uint16", "u16", "u16", 2, false},
    {"int16", "i16", "short", 2, false},
    {"uint32", "u32", "u32", 4, false},
    {"int32", "i32", "i32", 4, false},
    {"uint64", "u64", "u64", 8, false},
    {"int64", "i64", "long", 8, false},
    {"float16", "f16", "half", 2, true},
    {"bfloat16", "bf16", "bf16", 2, true},
    {"float32", "f32", "float", 4, true},
    {"float64", "f64", "double", 8, true},
    {"complex32", "c32", "chalf", 4, false},
    {"complex64", "c64", "cfloat", 8, false},
    {"complex128", "c128", "cdouble", 16, false},
    {"float8_e4m3fn", "f8_e4m3", "float8_e4m3", 1, true},
    {"float8_e5m2", "f8_e5m2", "f8_e5m2", 1, true},
}};

const Traits& traits(DType dtype) {
  const auto index = static_cast<std::size_t>(dtype);
  if (index >= kTraits.size()) {
    fail(ErrorCode::Unsupported, "dtype number {} is unknown to this release", index);
  }
  return kTraits.at(index);
}

}  // namespace

std::size_t element_size(DType dtype) {
  return traits(dtype).size;
}

bool is_floating(DType dtype) {
  return traits(dtype).floating;
}

std::string_view to_string(DType dtype) {
  return traits(dtype).name;
}

DType parse_dtype(std::string_view name) {
  std::string wanted = lowercase(trim(name));
  if (wanted.starts_with("torch.")) wanted.erase(0, 6);
  if (wanted.starts_with("fp")) wanted.erase(1, 1);
  std::vector<std::string> known;
  for (const DType dtype : kAllDTypes) {
    const Traits& entry = traits(dtype);
    if (wanted == entry.name || wanted == entry.short_name || wanted == entry.alias) return dtype;
    known.emplace_back(entry.short_name);
  }
  invalid("unknown dtype '{}'; use one of {}", name, join(known, ", "));
}

}  // namespace shardwire
