#pragma once

#include <array>
#include <barrier>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "shardwire/shardwire.hpp"

namespace shardwire::test {

/// A whole weight, whose values its type can hold exactly.
struct Weight {
  std::string key;
  Shape shape;
  DType dtype = DType::BFloat16;
  std::vector<float> values;

  /// Values of many sizes, so that neighbouring blocks get different scales.
  static Weight random(std::string key, const Shape& shape, std::uint64_t seed,
                       DType dtype = DType::BFloat16);
  /// `transposed` swaps the strides of the last two dims.
  [[nodiscard]] Part part(const AnySlice& slice = {}, Device device = {},
                          bool transposed = false) const;
};

/// Copies `from` over `to`, which has the same form.
void overwrite(const Part& to, const Part& from);

struct Quantized {
  std::vector<std::uint8_t> codes;
  std::vector<float> scales;

  bool operator==(const Quantized&) const = default;
};

/// Shares no code with the product.
Quantized quantize_plainly(const Weight& weight, const BlockFP8& settings);
std::uint8_t nearest_code(float value);

/// Ranks that are threads, with a collective between them.
class Trainer {
 public:
  using Failures = std::vector<std::optional<Error>>;

  Trainer(Volume volume, std::string name, std::size_t ranks);

  /// `options.group` is kept if it is set. `parts(rank)` is asked at each publish.
  Failures share(const std::function<std::vector<Part>(std::size_t)>& parts,
                 const ShareOptions& options);
  Failures share(const std::vector<std::vector<Part>>& parts, const ShareOptions& options);
  Failures publish(std::uint64_t version);
  Failures on_all_ranks(const std::function<void(std::size_t)>& step) const;

  /// The size of each collective since the last call.
  std::vector<std::size_t> take_collectives();
  void all_reduce(std::span<std::int32_t> numbers);

  std::vector<std::optional<Share>> shares;

 private:
  Volume volume_;
  std::string name_;
  std::barrier<> barrier_;
  std::mutex mutex_;
  std::vector<std::int32_t> reduced_;
  std::size_t arrived_ = 0;
  std::vector<std::size_t> collectives_;
};

::testing::AssertionResult none_failed(const Trainer::Failures& failures);
::testing::AssertionResult all_failed(const Trainer::Failures& failures,
                                      std::initializer_list<std::string_view> words);

/// Whether the share `name` offers just what quantising the whole weight gives.
::testing::AssertionResult offers(Client& client, const std::string& name, const Weight& weight,
                                  const BlockFP8& settings);

/// Random shapes, types, blocks and placements, with shards on `devices` in turn.
void check_random_placements(Volume& volume, Client& client, const std::vector<Device>& devices,
                             int cases);
/// Changes a few values, and checks that a worker's pull is exact and small.
void check_deltas(Volume& volume, Client& client, Device device, bool copy);

}  // namespace shardwire::test
