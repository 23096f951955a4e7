#include "core/tensor/convert.hpp"

#include <cstring>

#include "core/fail.hpp"
#include "core/tensor/dtype.hpp"
#include "core/tensor/float_formats.hpp"

namespace shardwire {

bool convert_floats(const std::byte* source, DType from, std::byte* destination, DType to,
                    std::int64_t count) {
  for (const DType dtype : {from, to}) {
    if (!is_floating(dtype)) invalid("{} is not a floating type", to_string(dtype));
  }
  bool overflowed = false;
  floats::visit_format(from, [&]<class From>(From) {
    floats::visit_format(to, [&]<class To>(To) {
      bool any = false;  // Unlike one that is captured, it cannot lie in the destination.
      for (std::int64_t i = 0; i < count; ++i) {
        typename From::Bits bits{};
        std::memcpy(&bits, source + (i * sizeof bits), sizeof bits);
        const typename To::Bits result = To::narrow(From::widen(bits));
        std::memcpy(destination + (i * sizeof result), &result, sizeof result);
        if (To::is_infinite(result)) [[unlikely]]
          any = any || !From::is_infinite(bits);
      }
      overflowed = any;
    });
  });
  return !overflowed;
}

}  // namespace shardwire
