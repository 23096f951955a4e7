// An engine that sleeps unmaps its weights, and keeps their addresses for when it wakes.
#include "core/limits.hpp"
#include "tests/gpu/fixture.hpp"

namespace shardwire::test {
namespace {

class SleepingWeights : Immovable {
 public:
  SleepingWeights() {
    CUDA_CALL(cuMemAddressReserve, &base_, kBytes, 0, 0, 0);
    wake();
  }
  ~SleepingWeights() {
    if (is_awake_) gpu::driver().unmap_chunk(base_, kBytes);
    gpu::driver().free_addresses(base_, kBytes);
  }

  [[nodiscard]] Part part() const {
    return {"w", {gpu::to_pointer(base_), DType::Int32, {512, 1024}}};
  }
  void sleep() {
    CUDA_CALL(cuMemUnmap, base_, kBytes);
    is_awake_ = false;
  }
  void wake() {
    const CUmemAllocationProp wanted{
        .type = CU_MEM_ALLOCATION_TYPE_PINNED,
        .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        .location = {CU_MEM_LOCATION_TYPE_DEVICE, kGpu.cuda_index}};
    CUmemGenericAllocationHandle chunk = 0;
    CUDA_CALL(cuMemCreate, &chunk, kBytes, &wanted, 0);
    CUDA_CALL(cuMemMap, base_, kBytes, 0, chunk, 0);
    CUDA_CALL(cuMemRelease, chunk);
    const CUmemAccessDesc access{wanted.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUDA_CALL(cuMemSetAccess, base_, kBytes, &access, 1);
    is_awake_ = true;
  }

 private:
  static constexpr std::size_t kBytes = 2 * kMiB;

  gpu::ContextScope scope_{kGpu};
  CUdeviceptr base_ = 0;
  bool is_awake_ = false;
};

class Sleep : public OnGpu {
 public:
  template <class Step>
  static ::testing::AssertionResult is_refused(const Step& step) {
    return fails_with(kInvalid, {"'w'", "asleep"}, step);
  }
};

TEST_F(Sleep, APullIntoMemoryThatIsAsleepIsRefused) {
  Share share = volume.share("model", {gpu_source("w", {512, 1024})});
  share.publish(1);
  SleepingWeights weights;
  const SideStream side;
  const PartsProvider provider = [&] { return std::vector{weights.part()}; };
  for (int way = 0; way < 8; ++way) {
    SCOPED_TRACE(way);
    const bool releases = (way & 1) != 0;
    const SubscribeOptions options{.reshare = (way & 2) != 0};
    Subscription policy = (way & 4) != 0 ? client.subscribe("model", provider, options)
                                         : client.subscribe("model", provider(), options);
    policy.pull();
    policy.stage({}, StageMemory::Host);
    if (releases) policy.release();
    weights.sleep();
    if (!releases) {
      EXPECT_TRUE(is_refused([&] { policy.commit(); }));
    }
    EXPECT_TRUE(is_refused([&] { policy.pull(); }));
    EXPECT_TRUE(is_refused([&] { policy.stage(); }));
    weights.wake();
    // The pull must still wait for this.
    CUDA_CALL(cuMemsetD8Async, gpu::address_of(weights.part().tensor.data), 1, 2 * kMiB,
              side.handle);
    policy.pull();
    CUDA_CALL(cuStreamSynchronize, side.handle);
    EXPECT_TRUE(holds(weights.part(), 1));
    policy.close();
  }
}

TEST_F(Sleep, APublishFromMemoryThatIsAsleepIsRefused) {
  SleepingWeights weights;
  for (int way = 0; way < 4; ++way) {
    SCOPED_TRACE(way);
    Share share = volume.share("model", {weights.part()}, {.copy = (way & 2) != 0});
    share.publish(1);
    if ((way & 1) != 0) share.release();
    weights.sleep();
    EXPECT_TRUE(is_refused([&] { share.publish(2); }));
    weights.wake();
    fill(weights.part(), way);
    share.publish(2);
    EXPECT_TRUE(holds({"w", client.get("model/w")}, way));
    share.close();
  }
}

TEST_F(Sleep, AReleaseLeavesNothingImportedOrAllocated) {
  cuda::Control* control = cuda::control();
  if (control == nullptr) GTEST_SKIP() << "only the double counts what a process holds";
  const auto trainer = start_peer();
  trainer->run("share w 512 1024 1:R 0 caller 30 job");
  trainer->run("update 1 1");
  const Part out = gpu_destination("w", {512, 1024});
  Subscription policy = client.subscribe("model", {out}, {.reshare = true});
  Share share = volume.share("copy", {gpu_source("w", {512, 1024})}, {.copy = true, .delta = true});
  const auto turn = [&](std::uint64_t version) {
    poison(out);
    policy.pull();
    policy.stage();
    EXPECT_TRUE(holds(out, 1));
    share.publish(version);
    EXPECT_GT(control->census().imports, 0);
    policy.release();
    share.release();
    EXPECT_EQ(control->census().imports, 0);
    // The two tensors.
    EXPECT_EQ(control->census().allocations, 2);
  };
  turn(1);
  turn(2);
}

}  // namespace
}  // namespace shardwire::test
