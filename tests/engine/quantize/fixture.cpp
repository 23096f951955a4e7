#include "tests/engine/quantize/fixture.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>
#include <thread>
#include <utility>

#include <fmt/format.h>

#include "core/checked.hpp"
#include "core/tensor/convert.hpp"
#include "core/tensor/tensor.hpp"
#include "gpu/copy.hpp"
#include "layout/selection.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/tensors.hpp"

namespace shardwire::test {
namespace {

/// The positions in the flattened weight of a slice's elements, in local order.
std::vector<std::int64_t> positions_of(const AnySlice& slice, const Shape& shape) {
  const layout::Selection selection = layout::select(slice, shape);
  const auto dims = selection.flat ? std::vector<std::vector<layout::Interval>>{{*selection.flat}}
                                   : selection.intervals;
  std::vector<std::int64_t> positions = {0};
  for (std::size_t dim = 0; dim < dims.size(); ++dim) {
    for (const std::int64_t outer : std::exchange(positions, {})) {
      for (const auto [start, stop] : dims[dim]) {
        for (auto i = start; i < stop; ++i) positions.push_back((outer * shape[dim]) + i);
      }
    }
  }
  return positions;
}

void convert(const void* from, DType from_type, void* to, DType to_type, std::int64_t count) {
  convert_floats(static_cast<const std::byte*>(from), from_type, static_cast<std::byte*>(to),
                 to_type, count);
}

template <class Element>
std::vector<Element> elements_of(const TensorView& tensor) {
  const std::vector<std::byte> bytes = bytes_of(tensor);
  std::vector<Element> elements(bytes.size() / sizeof(Element));
  std::ranges::copy(bytes, std::as_writable_bytes(std::span(elements)).begin());
  return elements;
}

class RandomCase {
 public:
  explicit RandomCase(std::uint64_t seed) : random_(seed) {}

  std::int64_t below(std::int64_t limit) { return static_cast<std::int64_t>(random_() % limit); }
  template <class Value>
  Value one_of(std::initializer_list<Value> values) {
    return values.begin()[below(std::ssize(values))];
  }

  /// The slices of each of four ranks. Together they cover the shape.
  std::vector<std::vector<AnySlice>> placement(const Shape& shape) {
    std::vector<std::vector<AnySlice>> slices(4);
    const std::int64_t kind = below(4);
    if (kind < 2) {
      const char* layout = one_of({"4:S(-2)", "4:S(-1)", "4:S(0)", "2x2:R,S(-2)", "2x2:S(-2),S(-1)",
                                   "2x2:SS(-2,2),S(-2)", "2x2:S(0),S(-2)", "4:R"});
      for (int rank = 0; rank < 4; ++rank) slices[rank] = {rank_slice(layout, rank, shape)};
      return slices;
    }
    // Stretches go to random ranks, so that a rank may have several or none.
    const std::size_t dim = shape.size() - 1 - below(2);
    const std::int64_t size = kind == 2 ? count_elements(shape) : shape[dim];
    for (std::int64_t start = 0, stop = 0; start < size; start = stop) {
      stop = std::min(size, start + 1 + below((size / 3) + 1));
      Slice box{Shape(shape.size()), shape};
      box.offsets[dim] = start;
      box.shape[dim] = stop - start;
      slices[below(4)].push_back(kind == 2 ? AnySlice(FlatSlice{start, stop}) : box);
    }
    return slices;
  }

 private:
  std::mt19937_64 random_;
};

}  // namespace

Weight Weight::random(std::string key, const Shape& shape, std::uint64_t seed, DType dtype) {
  Weight weight{std::move(key), shape, dtype, std::vector<float>(count_elements(shape))};
  std::mt19937_64 random(seed);
  for (float& value : weight.values) {
    const std::uint64_t bits = random();
    const auto fraction = static_cast<float>(static_cast<std::int32_t>(bits));
    double stored = 0;
    const float exact = std::ldexp(fraction, -28 - static_cast<int>((bits >> 32U) % 24));
    convert(&exact, DType::Float32, &stored, dtype, 1);
    convert(&stored, dtype, &value, DType::Float32, 1);
  }
  return weight;
}

Part Weight::part(const AnySlice& slice, Device device, bool transposed) const {
  const Shape local = local_shape(slice, shape);
  const std::vector<std::int64_t> positions = positions_of(slice, shape);
  transposed = transposed && local.size() >= 2;
  const std::int64_t rows = transposed ? local.end()[-2] : 1;
  const std::int64_t columns = local.back();
  std::vector<float> held(positions.size());
  for (std::int64_t i = 0; i < std::ssize(held); ++i) {
    const std::int64_t within = i % (rows * columns);
    held[i - within + (within % columns * rows) + (within / columns)] = values[positions[i]];
  }
  TensorView tensor = allocate_tensor(local, dtype, device);
  if (transposed) {
    tensor.strides = dense_strides(local);
    tensor.strides.end()[-2] = 1;
    tensor.strides.back() = rows;
  }
  const Part on_host{key, allocate_tensor(local, dtype)};
  convert(held.data(), DType::Float32, on_host.tensor.data, dtype, std::ssize(held));
  const Part made{key, tensor, slice, shape};
  overwrite(made, on_host);
  return made;
}

void overwrite(const Part& to, const Part& from) {
  const std::int64_t size = to.tensor.num_bytes();
  if (size == 0) return;
  if (const Device device = device_of(to.tensor.data); device.is_gpu()) {
    gpu::copy_bytes(device, to.tensor.data, from.tensor.data, size);
  } else {
    std::memcpy(to.tensor.data, from.tensor.data, size);
  }
}

std::uint8_t nearest_code(float value) {
  static const auto numbers = [] {
    std::array<double, 127> all{};
    for (int code = 0; code < 127; ++code) {
      all.at(code) = code < 8 ? std::ldexp(code, -9) : std::ldexp(8 + (code % 8), (code / 8) - 10);
    }
    return all;
  }();
  const double size = std::abs(value);
  auto code = std::min<std::size_t>(std::ranges::lower_bound(numbers, size) - numbers.begin(), 126);
  if (code > 0) {
    const double middle = (numbers.at(code - 1) + numbers.at(code)) / 2;
    if (size < middle || (size == middle && code % 2 == 1)) --code;
  }
  return code + (std::signbit(value) ? 128 : 0);
}

Quantized quantize_plainly(const Weight& weight, const BlockFP8& settings) {
  const std::int64_t rows = weight.shape.end()[-2];
  const std::int64_t columns = weight.shape.back();
  const std::int64_t down = divide_up(rows, settings.block[0]);
  const std::int64_t across = divide_up(columns, settings.block[1]);
  const auto block_of = [&](std::int64_t i) {
    const std::int64_t row = (i / columns / rows * down) + (i / columns % rows / settings.block[0]);
    return (row * across) + (i % columns / settings.block[1]);
  };
  const std::int64_t count = std::ssize(weight.values);
  Quantized result{.scales = std::vector(count / rows / columns * down * across, settings.eps)};
  for (std::int64_t i = 0; i < count; ++i) {
    result.scales[block_of(i)] = std::max(result.scales[block_of(i)], std::abs(weight.values[i]));
  }
  for (float& scale : result.scales) {
    scale /= 448;
    if (settings.scale == BlockFP8::Scale::Ue8m0) {
      scale = static_cast<float>(std::exp2(std::ceil(std::log2(double{scale}))));
    }
  }
  for (std::int64_t i = 0; i < count; ++i) {
    result.codes.push_back(nearest_code(weight.values[i] / result.scales[block_of(i)]));
  }
  return result;
}

Trainer::Trainer(Volume volume, std::string name, std::size_t ranks)
    : shares(ranks),
      volume_(std::move(volume)),
      name_(std::move(name)),
      barrier_(static_cast<std::ptrdiff_t>(ranks)) {}

void Trainer::all_reduce(std::span<std::int32_t> numbers) {
  {
    const std::lock_guard lock(mutex_);
    if (arrived_++ % shares.size() == 0) {
      reduced_.assign(numbers.begin(), numbers.end());
      collectives_.push_back(numbers.size());
    }
    EXPECT_EQ(numbers.size(), reduced_.size());
    reduced_.resize(std::max(numbers.size(), reduced_.size()));
    for (std::size_t i = 0; i < numbers.size(); ++i)
      reduced_[i] = std::max(reduced_[i], numbers[i]);
  }
  barrier_.arrive_and_wait();
  std::copy_n(reduced_.begin(), numbers.size(), numbers.begin());
  barrier_.arrive_and_wait();
}

std::vector<std::size_t> Trainer::take_collectives() {
  return std::exchange(collectives_, {});
}

Trainer::Failures Trainer::on_all_ranks(const std::function<void(std::size_t)>& step) const {
  Failures failures(shares.size());
  std::vector<std::thread> threads;
  threads.reserve(shares.size());
  for (std::size_t rank = 0; rank < shares.size(); ++rank) {
    threads.emplace_back([&, rank] {
      try {
        step(rank);
      } catch (const Error& error) {
        failures[rank] = error;
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  return failures;
}

Trainer::Failures Trainer::share(const std::function<std::vector<Part>(std::size_t)>& parts,
                                 const ShareOptions& options) {
  return on_all_ranks([&](std::size_t rank) {
    ShareOptions own = options;
    own.rank = static_cast<std::int64_t>(rank);
    own.world_size = std::ssize(shares);
    own.run = "run";
    if (!own.group) own.group = [this](std::span<std::int32_t> numbers) { all_reduce(numbers); };
    shares[rank] = volume_.share(name_, [parts, rank] { return parts(rank); }, own);
  });
}

Trainer::Failures Trainer::share(const std::vector<std::vector<Part>>& parts,
                                 const ShareOptions& options) {
  return share([parts](std::size_t rank) { return parts[rank]; }, options);
}

Trainer::Failures Trainer::publish(std::uint64_t version) {
  return on_all_ranks([&](std::size_t rank) { shares[rank].value().publish(version); });
}

::testing::AssertionResult none_failed(const Trainer::Failures& failures) {
  for (const auto& failure : failures) {
    if (failure) return ::testing::AssertionFailure() << failure->what();
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult all_failed(const Trainer::Failures& failures,
                                      std::initializer_list<std::string_view> words) {
  for (const auto& failure : failures) {
    auto result = fails_with(ErrorCode::InvalidArgument, words, [&] {
      if (failure) throw Error(*failure);
    });
    if (!result) return result << " on rank " << &failure - failures.data();
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult offers(Client& client, const std::string& name, const Weight& weight,
                                  const BlockFP8& settings) {
  const std::string key = name + '/' + weight.key;
  const TensorView codes = client.get(key, {}, {.verify = true});
  const TensorView scales = client.get(key + "_scale_inv", {}, {.verify = true});
  const Quantized expected = quantize_plainly(weight, settings);
  if (codes.dtype != DType::Float8E4M3 || codes.shape != weight.shape ||
      scales.dtype != DType::Float32 || scales.shape.size() != weight.shape.size()) {
    return ::testing::AssertionFailure() << key << " has the wrong types or shapes";
  }
  if (elements_of<float>(scales) != expected.scales) {
    return ::testing::AssertionFailure() << key << " has the wrong scales";
  }
  if (elements_of<std::uint8_t>(codes) != expected.codes) {
    return ::testing::AssertionFailure() << key << " has the wrong codes";
  }
  return ::testing::AssertionSuccess();
}

void check_random_placements(Volume& volume, Client& client, const std::vector<Device>& devices,
                             int cases) {
  for (int seed = 0; seed < cases; ++seed) {
    SCOPED_TRACE(fmt::format("seed {}", seed));
    RandomCase random(seed);
    const BlockFP8 settings{
        .keys = {"w*"},
        .block = {random.one_of({1, 3, 8, 16, 128}), random.one_of({1, 5, 32, 64, 128})},
        .eps = random.one_of({1e-4F, 0.5F}),
        .scale = random.one_of({BlockFP8::Scale::Float32, BlockFP8::Scale::Ue8m0})};
    std::vector<Weight> weights;
    std::vector<std::vector<Part>> parts(4);
    for (int i = 0; i < 4; ++i) {
      Shape shape = {1 + random.below(40),
                     random.one_of<std::int64_t>({128, 1 + random.below(150)})};
      while (shape.size() < 4 && random.below(3) == 0) shape.insert(shape.begin(), 2 + i % 2);
      const DType dtype =
          random.one_of({DType::BFloat16, DType::Float16, DType::Float32, DType::Float64});
      const Weight& weight =
          weights.emplace_back(Weight::random(fmt::format("w{}", i), shape, (4 * seed) + i, dtype));
      const auto slices = random.placement(shape);
      for (std::size_t rank = 0; rank < parts.size(); ++rank) {
        for (const AnySlice& slice : slices[rank]) {
          const Device device = devices[parts[rank].size() % devices.size()];
          parts[rank].push_back(weight.part(slice, device, random.below(4) == 0));
        }
      }
    }
    const std::string name = fmt::format("case{}", seed);
    Trainer trainer(volume, name, parts.size());
    ASSERT_TRUE(none_failed(trainer.share(parts, {.quantize = settings})));
    trainer.take_collectives();
    ASSERT_TRUE(none_failed(trainer.publish(1)));
    EXPECT_LE(trainer.take_collectives().size(), 1);
    for (const Weight& weight : weights) ASSERT_TRUE(offers(client, name, weight, settings));
  }
}

void check_deltas(Volume& volume, Client& client, Device device, bool copy) {
  const BlockFP8 settings{.keys = {"w"}};
  Weight weight = Weight::random("w", {600, 512}, 1);
  const auto held_by = [&](std::int64_t rank, Device place) {
    return weight.part(rank_slice("2:S(0)", rank, weight.shape), place);
  };
  const std::vector<std::vector<Part>> parts = {{held_by(0, device)}, {held_by(1, device)}};
  Trainer trainer(volume, "policy", 2);
  ASSERT_TRUE(
      none_failed(trainer.share(parts, {.copy = copy, .delta = true, .quantize = settings})));
  const Part codes{"w", allocate_tensor(weight.shape, DType::Float8E4M3)};
  const Part scales{"w_scale_inv", allocate_tensor({5, 4}, DType::Float32)};
  Subscription subscription = client.subscribe("policy", {codes, scales});
  for (std::uint64_t version = 1; version <= 4; ++version) {
    for (std::size_t i = version; i < weight.values.size(); i += 997) weight.values[i] *= -1;
    // This one gives a block that straddles the ranks another scale, and so other codes.
    weight.values[310 * 512] = static_cast<float>(8 + version);
    for (std::int64_t rank = 0; rank < 2; ++rank) overwrite(parts[rank][0], held_by(rank, {}));
    ASSERT_TRUE(none_failed(trainer.publish(version)));
    const Report report = subscription.pull();
    const Quantized pulled{elements_of<std::uint8_t>(codes.tensor),
                           elements_of<float>(scales.tensor)};
    EXPECT_TRUE(pulled == quantize_plainly(weight, settings)) << version;
    if (version > 1) {
      EXPECT_LT(report.wire_bytes, codes.tensor.num_bytes() / 8) << version;
    }
  }
}

}  // namespace shardwire::test
