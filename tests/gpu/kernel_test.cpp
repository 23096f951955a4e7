// The kernels against the host's code: their host build, and through a driver.
#include "tests/gpu/double/kernel.hpp"

#include <array>
#include <bit>
#include <cmath>
#include <set>

#include <gtest/gtest.h>

#include "core/tensor/convert.hpp"
#include "gpu/memory.hpp"
#include "gpu/moves.hpp"
#include "layout/copies.hpp"
#include "layout/host_copy.hpp"
#include "tests/layout/reference.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/gpu.hpp"

namespace shardwire::test {
namespace {

using Buffer = std::vector<std::byte>;
using gpu::Move;

constexpr std::uint64_t kSourceAddress = std::uint64_t{1} << 40U;
constexpr std::uint64_t kDestinationAddress = std::uint64_t{2} << 40U;
constexpr std::byte kUntouched{0x5a};
constexpr std::array kFloats = {DType::Float64,  DType::Float32,    DType::Float16,
                                DType::BFloat16, DType::Float8E4M3, DType::Float8E5M2};

Buffer noise(std::size_t size) {
  Buffer bytes(size);
  std::uint32_t state = 1;
  for (std::byte& byte : bytes) byte = std::byte((state = (state * 1664525) + 1013904223) >> 24U);
  return bytes;
}

std::vector<gpu::Copy> between(std::vector<gpu::Copy> copies, std::uint64_t from,
                               std::uint64_t to) {
  for (gpu::Copy& copy : copies) {
    copy.source = std::bit_cast<const std::byte*>(from);
    copy.destination = std::bit_cast<std::byte*>(to);
  }
  return copies;
}

std::vector<Move> moves_for(const std::vector<gpu::Copy>& copies) {
  return gpu::plan_moves(between(copies, kSourceAddress, kDestinationAddress));
}

std::vector<int> widths_of(const StridedCopy& copy) {
  std::vector<int> widths;
  for (const Move& move : moves_for({{.copy = copy}})) widths.push_back(move.width);
  return widths;
}

/// Moves a copy behind those before it at both ends, and says where it then ends.
void append(StridedCopy& copy, std::int64_t& source_end, std::int64_t& destination_end) {
  const auto place = [&](std::int64_t& offset, layout::Side side, std::int64_t& end) {
    offset += (end - layout::extent(copy, side).begin + 15) / 16 * 16;
    end = layout::extent(copy, side).end;
  };
  place(copy.source_offset, layout::Side::Source, source_end);
  place(copy.destination_offset, layout::Side::Destination, destination_end);
}

/// Runs of whole units in up to seven dims, which may be permuted, padded and reversed.
StridedCopy random_copy(Dice& dice, std::int64_t unit) {
  const std::int64_t rank = dice.between(0, 7);
  const Shape shape =
      dice.shape(rank, rank > 3 ? 2 : 1, rank > 3 ? 3 : 120 / (rank * rank + 1) + 4);
  StridedCopy copy{.source_offset = unit * dice.between(0, 15),
                   .destination_offset = unit * dice.between(0, 15),
                   .run_length = dice.one_in(2) ? unit : unit * dice.between(1, rank > 1 ? 3 : 70)};
  if (dice.one_in(2)) copy.destination_offset = copy.source_offset;
  const std::int64_t pitch = dice.one_in(3) ? (copy.run_length + 15) / 16 * 16 : copy.run_length;
  const Shape from = dice.strides(shape, pitch);
  const Shape to = dice.strides(shape, pitch);
  for (std::int64_t dim = 0; dim < rank; ++dim) {
    copy.loops.push_back({shape[dim], dice.one_in(20) ? 0 : from[dim], to[dim]});
  }
  return copy;
}

/// The parameter says whether a driver runs the kernel.
class Kernel : public ::testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    if (GetParam() && !built_with_gpu()) GTEST_SKIP() << "this build has no GPU support";
  }

  static Buffer run(const std::vector<gpu::Copy>& copies, Buffer source, std::int64_t size) {
    Buffer destination(size, kUntouched);
    if (!GetParam()) {
      const std::vector<Move> moves = moves_for(copies);
      cuda::run_kernel(moves, moves.back().first_block + gpu::count_blocks(moves.back()),
                       gpu::kBlockThreads, [&](std::uint64_t, bool write) {
                         Buffer& end = write ? destination : source;
                         return cuda::Window{write ? kDestinationAddress : kSourceAddress,
                                             end.size(), end.data()};
                       });
      return destination;
    }
    load_driver();
    const Device device = Device::cuda();
    const auto from = gpu::allocate(device, std::ssize(source));
    const auto to = gpu::allocate(device, size);
    gpu::copy_bytes(device, from.get(), source.data(), std::ssize(source));
    gpu::copy_bytes(device, to.get(), destination.data(), size);
    gpu::run_copies(device, between(copies, std::bit_cast<std::uint64_t>(from.get()),
                                    std::bit_cast<std::uint64_t>(to.get())));
    gpu::copy_bytes(device, destination.data(), to.get(), size);
    return destination;
  }

  static std::vector<std::uint64_t> digests(std::vector<gpu::PlacedBytes> all, Buffer source,
                                            std::vector<std::uint64_t> sums) {
    if (!GetParam()) {
      for (gpu::PlacedBytes& bytes : all) bytes.data = std::bit_cast<std::byte*>(kSourceAddress);
      const std::vector<Move> moves = gpu::plan_digests(all, kDestinationAddress);
      const std::span written = std::as_writable_bytes(std::span(sums));
      cuda::run_digest_kernel(
          moves, moves.back().first_block + gpu::count_blocks(moves.back()), gpu::kBlockThreads,
          [&](std::uint64_t, bool write) {
            return write ? cuda::Window{kDestinationAddress, written.size(), written.data()}
                         : cuda::Window{kSourceAddress, source.size(), source.data()};
          });
      return sums;
    }
    load_driver();
    const auto there = gpu::allocate(Device::cuda(), std::ssize(source));
    gpu::copy_bytes(Device::cuda(), there.get(), source.data(), std::ssize(source));
    for (gpu::PlacedBytes& bytes : all) bytes.data = there.get();
    gpu::add_digests(Device::cuda(), all, sums);
    return sums;
  }

  /// Runs the copies in one launch.
  static void expect_exact(std::vector<gpu::Copy> copies) {
    std::int64_t source_size = 0;
    std::int64_t size = 0;
    for (gpu::Copy& copy : copies) append(copy.copy, source_size, size);
    const Buffer source = noise(source_size);
    Buffer expected(size, kUntouched);
    for (const gpu::Copy& copy : copies) {
      for (const auto& [from, to] : moves_of(copy.copy)) expected[to] = source[from];
    }
    EXPECT_TRUE(run(copies, source, size) == expected);
  }
};

TEST_P(Kernel, CopiesRandomLayoutsAsTheReferenceDoes) {
  std::set<std::pair<Move::Kind, int>> kinds;
  int most_dims = 0;
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    std::vector<gpu::Copy> copies(dice.between(1, 12));
    for (gpu::Copy& copy : copies) copy.copy = random_copy(dice, dice.pick({1, 2, 4, 8, 16}));
    expect_exact(copies);
    for (const Move& move : moves_for(copies)) {
      kinds.emplace(move.kind, move.width);
      most_dims = std::max<int>(most_dims, move.rank);
    }
  }
  for (const int width : {1, 2, 4, 8, 16}) EXPECT_TRUE(kinds.contains({Move::Kind::Copy, width}));
  EXPECT_EQ(most_dims, gpu::kMoveDims);
}

TEST_P(Kernel, TransposesInTiles) {
  Dice dice(1);
  std::vector<gpu::Copy> copies;
  for (const std::int64_t unit : {1, 2, 4, 8}) {
    for (const std::int64_t planes : {1, 3}) {
      const std::int64_t rows = dice.between(16, 70);
      const std::int64_t columns = dice.between(16, 70);
      const std::int64_t plane = (rows + 1) * (columns + 3) * unit;
      const StridedCopy copy{unit,
                             3 * unit,
                             unit,
                             {{planes, plane, -plane},
                              {rows, (columns + 3) * unit, unit},
                              {columns, unit, (rows + 1) * unit}}};
      EXPECT_EQ(moves_for({{.copy = copy}}).at(0).kind, Move::Kind::Transpose);
      copies.push_back({.copy = copy});
    }
  }
  expect_exact(copies);
}

TEST_P(Kernel, CopiesRunsAtEveryAlignmentAndAcrossBlocks) {
  std::vector<gpu::Copy> copies = {{.copy = {3, 3, (16 * 3 * gpu::kBlockUnits) + 21}}};
  for (std::int64_t from = 0; from < 16; ++from) {
    for (std::int64_t to = 0; to < 16; ++to) {
      copies.push_back({.copy = {from, to, 90 + from, {{2, 128, 144}}}});
    }
  }
  expect_exact(copies);
}

TEST_P(Kernel, CastsAsTheHostDoes) {
  Dice dice(2);
  for (const DType from : kFloats) {
    for (const DType to : kFloats) {
      if (from == to) continue;
      SCOPED_TRACE(std::string(to_string(from)) + " to " + std::string(to_string(to)));
      const auto in = static_cast<std::int64_t>(element_size(from));
      const auto out = static_cast<std::int64_t>(element_size(to));
      std::vector<gpu::Copy> copies = {{.copy = {0, 0, in * 3000}, .from = from, .to = to},
                                       {.copy = random_copy(dice, in), .from = from, .to = to}};
      std::int64_t source_size = 0;
      std::int64_t size = 0;
      for (gpu::Copy& copy : copies) append(copy.copy, source_size, size);
      const Buffer source = noise(source_size);
      Buffer got = run(copies, source, size / in * out);
      Buffer expected(got.size(), kUntouched);
      for (const gpu::Copy& copy : copies) {
        for (const auto& [read, written] : moves_of(copy.copy)) {
          if (read % in != 0) continue;
          const std::int64_t at = written / in * out;
          convert_floats(&source[read], from, &expected[at], to, 1);
          // A GPU need not keep a NaN's sign or payload.
          const auto is_nan = [&](const std::byte* element) {
            float value = 0;
            convert_floats(element, to, reinterpret_cast<std::byte*>(&value), DType::Float32, 1);
            return std::isnan(value);
          };
          if (is_nan(&expected[at]) && is_nan(&got[at])) std::copy_n(&got[at], out, &expected[at]);
        }
      }
      EXPECT_TRUE(got == expected);
    }
  }
}

TEST_P(Kernel, DigestsAsTheHostDoes) {
  std::set<int> widths;
  for (std::uint64_t seed = 0; seed < 40; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    std::vector<gpu::PlacedBytes> all(dice.between(1, 12));
    for (gpu::PlacedBytes& bytes : all) bytes.copy = random_copy(dice, dice.pick({1, 2, 4, 8, 16}));
    // Many blocks of threads and of weights, and a place that 32 bits do not hold.
    if (seed < 16) all.push_back({.copy = {3, dice.between(0, 15), 100'021}});
    std::int64_t source_size = 0;
    std::int64_t size = 0;
    for (gpu::PlacedBytes& bytes : all) append(bytes.copy, source_size, size);
    if (seed < 16) all.back().copy.destination_offset += std::int64_t{5} << 32U;
    const Buffer source = noise(source_size);
    const std::vector<std::uint64_t> before = {0, 7, UINT64_MAX};
    std::vector<std::uint64_t> expected = before;
    for (gpu::PlacedBytes& bytes : all) {
      bytes.tag = dice.between(0, 2);
      expected[bytes.tag] += layout::digest_on_host(bytes.copy, source.data());
    }
    EXPECT_EQ(digests(all, source, before), expected);
    for (const Move& move : gpu::plan_digests(all, 8)) widths.insert(move.width);
  }
  EXPECT_EQ(widths, (std::set{1, 2, 4, 8, 16}));
}

INSTANTIATE_TEST_SUITE_P(All, Kernel, ::testing::Bool(),
                         [](const auto& each) { return each.param ? "driver" : "host"; });

TEST(Moves, UseTheWidestUnitsThatAlignmentAllows) {
  EXPECT_EQ(widths_of({0, 0, 384, {{100, 1536, 384}}}), std::vector{16});
  EXPECT_EQ(widths_of({3, 19, 1000}), (std::vector{1, 16, 1}));
  EXPECT_EQ(widths_of({0, 4, 1000}), std::vector{4});
  EXPECT_EQ(widths_of({0, 0, 64, {{100, 66, 64}}}), std::vector{2});
  EXPECT_EQ(widths_of({}), std::vector<int>{});
}

TEST(Moves, KeepTheirIndicesWithin32Bits) {
  std::int64_t bytes = 0;
  for (const Move& move : moves_for({{.copy = {0, 1, 3 << 20, {{3000, 4 << 20, 3 << 20}}}}})) {
    EXPECT_LE(move.units, INT32_MAX);
    bytes += std::int64_t{move.units} * move.width;
  }
  EXPECT_EQ(bytes, std::int64_t{3000} * (3 << 20));
  EXPECT_TRUE(fails_with(ErrorCode::LimitExceeded, {"smaller batches"},
                         [] { moves_for({{.copy = {0, 1, 5 * kHuge}}}); }));
  EXPECT_TRUE(fails_with(ErrorCode::InvalidArgument, {"aligned"}, [] {
    moves_for({{.copy = {2, 0, 8}, .from = DType::Float32, .to = DType::Float16}});
  }));
}

}  // namespace
}  // namespace shardwire::test
