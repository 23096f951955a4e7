#include <cmath>

#include "tests/engine/quantize/fixture.hpp"
#include "tests/gpu/fixture.hpp"

namespace shardwire::test {
namespace {

using Fp8OnGpu = OnGpu;

TEST_F(Fp8OnGpu, AnyPlacementGivesTheBitsOfTheWholeTensor) {
  check_random_placements(volume, client, {kGpu}, 25);
}

TEST_F(Fp8OnGpu, ShardsMayLieOnSeveralDevices) {
  const Device last = gpu::devices().back().device;
  check_random_placements(volume, client, {kGpu, Device{}, last}, 10);
}

TEST_F(Fp8OnGpu, DeltasAreExactAndSmall) {
  check_deltas(volume, client, kGpu, false);
}

TEST_F(Fp8OnGpu, DeltasBetweenSnapshotsAreExactAndSmall) {
  check_deltas(volume, client, kGpu, true);
}

TEST_F(Fp8OnGpu, ANanIsRefused) {
  Weight weight = Weight::random("w", {130, 256}, 1);
  weight.values.back() = std::nanf("");
  Share share = volume.share("policy", {weight.part({}, kGpu)}, {.quantize = BlockFP8{{"w"}}});
  EXPECT_TRUE(fails_with(kInvalid, {"'w'", "NaN"}, [&] { share.publish(1); }));
}

TEST_F(Fp8OnGpu, MisalignedValuesNeverReachTheKernel) {
  Part part{"w", allocate_tensor({4, 9}, DType::BFloat16, kGpu)};
  part.tensor.data = static_cast<std::byte*>(part.tensor.data) + 1;
  part.tensor.shape = {4, 8};
  Share share = volume.share("policy", {part}, {.quantize = BlockFP8{{"w"}}});
  EXPECT_TRUE(fails_with(kInvalid, {"'w'", "aligned"}, [&] { share.publish(1); }));
}

}  // namespace
}  // namespace shardwire::test
