#include "tools/reshard.hpp"

#include "core/checked.hpp"
#include "core/tensor.hpp"
#include "core/text.hpp"
#include "tools/console.hpp"

namespace shardwire::tools {

std::int64_t whole_bytes(const Reshard& reshard) {
  return checked_multiply(count_bytes(reshard.shape, reshard.dtype), reshard.tensors);
}

std::string to_string(const Reshard& reshard) {
  return fmt::format("{} of {} {} ({}), from {} to rank {} of {}",
                     counted(reshard.tensors, "tensor"), to_string(reshard.dtype),
                     format_shape(reshard.shape), format_bytes(whole_bytes(reshard)),
                     to_string(reshard.from), reshard.rank, to_string(reshard.to));
}

}  // namespace shardwire::tools
