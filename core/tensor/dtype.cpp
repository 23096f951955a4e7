#include "core/tensor/dtype.hpp"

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
  std::int64_t values = 1;
};

constexpr Traits only_named(std::string_view name, std::size_t size) {
  return {name, name, name, size, false};
}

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
    {"float8_e4m3fnuz", "f8_e4m3fnuz", "f8_e4m3fnuz", 1, false},
    {"float8_e5m2fnuz", "f8_e5m2fnuz", "f8_e5m2fnuz", 1, false},
    {"float8_e8m0fnu", "f8_e8m0", "float8_e8m0", 1, false},
    {"float8_e5m3fnu", "f8_e5m3fnu", "f8_e5m3fnu", 1, false},
    {"bcomplex32", "bc32", "bc32", 4, false},
    // Not "f4", "u4" or "i4", by which a user of NumPy means 32 bits.
    {"float4_e2m1fn_x2", "f4_x2", "f4_x2", 1, false, 2},
    {"float6_e2m3fn_x4", "f6_e2m3_x4", "f6_e2m3_x4", 3, false, 4},
    {"float6_e3m2fn_x4", "f6_e3m2_x4", "f6_e3m2_x4", 3, false, 4},
    only_named("bits1x8", 1),
    only_named("bits2x4", 1),
    only_named("bits4x2", 1),
    only_named("bits8", 1),
    only_named("bits16", 2),
    only_named("float4_e2m1fn", 1),
    only_named("float6_e2m3fn", 1),
    only_named("float6_e3m2fn", 1),
    only_named("uint1", 1),
    only_named("uint2", 1),
    only_named("uint3", 1),
    only_named("uint4", 1),
    only_named("uint5", 1),
    only_named("uint6", 1),
    only_named("uint7", 1),
    only_named("int1", 1),
    only_named("int2", 1),
    only_named("int3", 1),
    only_named("int4", 1),
    only_named("int5", 1),
    only_named("int6", 1),
    only_named("int7", 1),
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

std::int64_t values_per_element(DType dtype) {
  return traits(dtype).values;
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
