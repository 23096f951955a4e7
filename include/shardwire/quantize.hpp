#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace shardwire {

/// Publishes a weight KEY as float8_e4m3fn, and "KEY_scale_inv" as one float32 for each block of
/// its last two dims. In float32, scale = max(largest magnitude, eps) / 448 and code = value /
/// scale, rounded to nearest even.
struct BlockFP8 {
  /// Which values a block's scale may take.
  enum class Scale : std::uint8_t {
    Float32 = 0,
    Ue8m0 = 1,  ///< Rounded up to a power of two, and still published as float32.
  };
  static constexpr float kDefaultEps = 1e-4F;

  /// Keys or shell patterns. With none: the weights of linear layers and stacked experts, but not
  /// those of embeddings, heads, routers and LoRA.
  std::vector<std::string> keys{};
  std::vector<std::string> exclude{};  ///< Exceptions to `keys`. These need not match anything.
  std::array<std::int64_t, 2> block = {128, 128};  ///< Rows and columns.
  float eps = kDefaultEps;
  Scale scale = Scale::Float32;
};

/// A blocking collective: replaces each number by the largest that any rank of a group has there.
using AllReduceMax = std::function<void(std::span<std::int32_t>)>;

}  // namespace shardwire
