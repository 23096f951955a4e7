// What only the double can show: failures, missing features, and that it is as strict as it says.
#include <sys/mman.h>

#include <cstdlib>

#include <fmt/core.h>
#include <gmock/gmock.h>

#include "gpu/copy.hpp"
#include "gpu/ipc.hpp"
#include "tests/gpu/fixture.hpp"

namespace shardwire::test {
namespace {

class Steered : public OnGpu {
 public:
  void SetUp() override {
    if (control == nullptr) GTEST_SKIP() << "a real driver cannot be steered";
  }

  cuda::Control* control = cuda::control();
};

TEST_F(Steered, WithoutPeerAccessItStagesAndSaysSoOnce) {
  const auto owner = start_peer();
  owner->run("put_many 3 w 64 64 1:R 0 caller");
  control->behave({.peer_access = false});
  const TensorView out = allocate_tensor({64, 64}, DType::Int32, Device::cuda(1));
  for (int i = 0; i < 3; ++i) {
    EXPECT_EQ(client.get({fmt::format("w{}", i), out}).method, "pack");
    EXPECT_TRUE(holds({"", out}, i));
  }
  EXPECT_EQ(times_logged("cuda:1 has no peer access to cuda:0"), 1);
  EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {"require_gpu_direct"},
                         [&] { client_over("local", true).get({"w0", out}); }));
  EXPECT_EQ(client.get(gpu_destination("w0", {64, 64})).method, "direct");
}

TEST_F(Steered, GpusAreToldApartByUuid) {
  ::setenv("CUDA_VISIBLE_DEVICES", "1,0", 1);
  const auto owner = start_peer();
  ::unsetenv("CUDA_VISIBLE_DEVICES");
  owner->run("put w 8 8 1:R 0 copy 1");
  control->behave({.peer_access = false});
  EXPECT_EQ(client.get({"w", allocate_tensor({8, 8}, DType::Int32, Device::cuda(1))}).method,
            "direct");
  EXPECT_EQ(client.get(gpu_destination("w", {8, 8})).method, "pack");
}

TEST_F(Steered, AFailedImportFallsBackAndLeavesNothingMapped) {
  const auto owner = start_peer();
  const Part out = gpu_destination("w", {1536, 1024});
  for (const auto& [storage, call, successes] : {std::tuple{Storage::Gpu, "cuIpcOpenMemHandle", 0},
                                                 {Storage::Chunks, "cuMemMap", 2},
                                                 {Storage::Chunks, "cuMemSetAccess", 0}}) {
    owner->keep_tensors_in(storage);
    owner->run(fmt::format("put {} 1536 1024 1:R 0 caller 1", call));
    poison(out);
    control->inject(call, successes, CUDA_ERROR_MAP_FAILED, 1);
    EXPECT_EQ(client.get({call, out.tensor}).method, "pack");
    EXPECT_TRUE(holds(out, 1));
    EXPECT_EQ(control->census().imports, 0);
  }
  EXPECT_EQ(times_logged("CUDA IPC cannot map"), 3);
}

TEST_F(Steered, AFailedCallGivesAnErrorAndTheNextReadWorks) {
  const Part out = gpu_destination("w", {64, 64});
  volume.put(gpu_source("w", {64, 64}));
  for (const auto& [transport, call, successes] : {std::tuple{"local", "cuLaunchKernel", 0},
                                                   {"tcp", "cuLaunchKernel", 0},
                                                   {"tcp", "cuLaunchKernel", 1},
                                                   {"tcp", "cuMemHostRegister", 0},
                                                   {"tcp", "cuCtxSynchronize", 0}}) {
    SCOPED_TRACE(fmt::format("{} {} {}", transport, call, successes));
    Client reader = client_over(transport);
    poison(out);
    control->inject(call, successes, CUDA_ERROR_UNKNOWN, 1);
    EXPECT_TRUE(fails_with(ErrorCode::System, {"'w'", "CUDA error 999"}, [&] { reader.get(out); }));
    reader.get(out);
    EXPECT_TRUE(holds(out, 1));
  }
}

TEST_F(Steered, ServingDoesNotSpoilAGraphThatIsBeingCaptured) {
  control->behave({.capturing = true});
  volume.put(gpu_source("w", {64, 64}), {.streams = {{kGpu}}});
  EXPECT_TRUE(holds({"", client_over("tcp").get("w")}, 1));
}

TEST_F(Steered, ClosingGivesEverythingBack) {
  const auto held = [&] {
    const cuda::Census census = control->census();
    return std::pair(census.imports, census.pinned_ranges);
  };
  const auto before = held();
  const auto owner = start_peer();
  owner->run("put theirs 64 64 1:R 0 copy 1");
  volume.put(gpu_source("mine", {64, 64}));
  client.get(gpu_destination("theirs", {64, 64}));
  client.get("mine");
  EXPECT_EQ(held(), std::pair(before.first + 1, before.second + 1));
  client.close();
  volume = second;
  EXPECT_TRUE(eventually([&] { return held() == before; }));
}

TEST_F(Steered, WithNoRoomForASlotOnTheGpuItPacksOnTheHostUnlessThatIsForbidden) {
  volume.put(gpu_source("w", {64, 64}));
  const Part out = poisoned_part("w", {64, 64}, Slice{{0, 8}, {64, 8}}, Storage::Gpu);
  client.get(out);
  // The owner's slot for a pack, and the reader's for a span.
  for (const Method method : {Method::Pack, Method::Span}) {
    Client strict(registry.address(), {{.require_gpu_direct = true}, method});
    control->inject("cuMemAlloc", 0, CUDA_ERROR_OUT_OF_MEMORY, 1);
    EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {"cannot allocate"}, [&] { strict.get(out); }));
  }
  Client reader(registry.address(), {.method = Method::Pack});
  poison(out);
  const int pinned = control->census().pinned_ranges;
  control->inject("cuMemAlloc", 0, CUDA_ERROR_OUT_OF_MEMORY, 1);
  reader.get(out);
  EXPECT_EQ(control->census().pinned_ranges, pinned + 2);
  EXPECT_TRUE(holds(out, 1));
  EXPECT_EQ(times_logged("pass through host memory, for want of a slot"), 1);
}

TEST_F(Steered, TheDoubleCatchesBrokenRules) {
  const auto breaks = [&](const char* rule, const std::function<void()>& call) {
    EXPECT_THROW(call(), Error) << rule;
    EXPECT_THAT(control->take_violations(), ::testing::ElementsAre(::testing::HasSubstr(rule)));
    control->behave({});
  };
  const auto block = gpu::allocate(kGpu, 1000);
  const auto chunks = allocate_chunks(1, {.device = Device::cuda(1)});
  // A system call fails on the address, where touching it would end the test.
  const FileDescriptor file(::memfd_create("probe", MFD_CLOEXEC));
  EXPECT_EQ(::write(file.get(), block.get(), 1), -1);

  const auto copy = [&](const void* source, std::int64_t offset) {
    const gpu::Copy one{static_cast<const std::byte*>(source), block.get(), {0, offset, 8}};
    gpu::run_copies(kGpu, {&one, 1});
  };
  breaks("illegal write", [&] { copy(block.get(), 1000); });
  breaks("illegal read", [&] { copy(chunks.get(), 0); });
  breaks("illegal read", [&] { copy(&file, 0); });
  breaks("no current context", [] { CUDA_CALL(cuCtxSynchronize); });
  breaks("its own handle", [&] {
    gpu::open_block(kGpu, {}, gpu::export_block(gpu::find_allocation(block.get(), 1)));
  });

  auto lent = gpu_source("w", {8, 8}).tensor;
  volume.put({"w", {lent.data, lent.dtype, lent.shape}}, {.copy = false});
  const auto reader = start_peer();
  EXPECT_EQ(reader->ask("get w 8 8 1:R 0 1"), "direct");
  lent = {};
  EXPECT_THAT(control->take_violations(), ::testing::ElementsAre(::testing::HasSubstr("open")));
}

}  // namespace
}  // namespace shardwire::test
