// GPU memory as a source and a destination, on any driver.
#include "gpu/memory.hpp"

#include <future>
#include <thread>

#include <fmt/core.h>

#include "core/limits.hpp"
#include "core/mapping.hpp"
#include "core/tensor/convert.hpp"
#include "gpu/copy.hpp"
#include "gpu/streams.hpp"
#include "tests/gpu/fixture.hpp"

namespace shardwire::test {
namespace {

TensorView view_into(const std::shared_ptr<void>& memory, std::int64_t offset, const Shape& shape,
                     DType dtype = DType::Int32) {
  return {.data = static_cast<std::byte*>(memory.get()) + offset,
          .dtype = dtype,
          .shape = shape,
          .owner = memory};
}

TensorView view_into(const TensorView& parent, std::int64_t offset, const Shape& shape,
                     DType dtype = DType::Int32) {
  return view_into(std::shared_ptr<void>(parent.owner, parent.data), offset, shape, dtype);
}

/// A slow piece of work, and then a fill with poison.
void poison_slowly(const Part& part, CUstream stream) {
  CUDA_CALL(
      cuLaunchHostFunc, stream, [](void*) { std::this_thread::sleep_for(Seconds(0.03)); }, nullptr);
  CUDA_CALL(cuMemsetD8Async, gpu::address_of(part.tensor.data), 0x5a, part.tensor.num_bytes(),
            stream);
}

using GpuMemory = OnGpu;

TEST_F(GpuMemory, AViewAtAnOddOffsetMovesExactlyItsBytes) {
  constexpr std::int64_t kSize = 100'001;
  for (const Storage from : {Storage::Host, Storage::Gpu}) {
    const Part parent = source_part("parent", {30'000}, {}, 1, from);
    const TensorView source = view_into(parent.tensor, 1237, {kSize}, DType::UInt8);
    std::vector<std::byte> expected(120'000, std::byte{0x5a});
    std::ranges::copy(bytes_of(source), expected.begin() + 77);
    for (const bool copy : {true, false}) {
      volume.put({"w", source}, {.copy = copy});
      for (const char* transport : {"local", "tcp"}) {
        for (const Storage to : {Storage::Host, Storage::Gpu}) {
          const Part out = poisoned_part("out", {30'000}, {}, to);
          client_over(transport).get({"w", view_into(out.tensor, 77, {kSize}, DType::UInt8)});
          EXPECT_TRUE(bytes_of(view_into(out.tensor, 0, {120'000}, DType::UInt8)) == expected);
        }
      }
    }
  }
  const Part inner{"inner", view_into(blank_tensor({9999}, Storage::Gpu), 1236, {33, 7})};
  fill(inner, 1);
  volume.put(inner, {.copy = false});
  EXPECT_EQ(start_peer()->ask("get inner 33 7 2:S(1) 1 1"), "direct");
}

TEST_F(GpuMemory, AViewAcrossChunksIsReadableAtBothEnds) {
  const auto chunks = allocate_chunks(120 * kMiB, {.chunk_bytes = 20 * kMiB});
  const Part large{"large", view_into(chunks, (13 * kMiB) + 512, {25'600, 1024})};
  fill(large, 1);
  volume.put(large, {.copy = false});
  const auto reader = start_peer(Storage::Chunks);
  EXPECT_EQ(reader->ask("get large 25600 1024 1:R 0 1"), "direct");

  // More chunks than one reply carries.
  Part sparse{"sparse", view_into(allocate_chunks(140 * kMiB), 0, {70, 8})};
  sparse.tensor.strides = {2 * kMiB / 4, 1};
  const Part dense = gpu_source("dense", {70, 8}, 2);
  volume.put(dense);
  client.get({"dense", sparse.tensor});
  volume.put(sparse, {.copy = false});
  EXPECT_EQ(reader->ask("get sparse 70 8 1:R 0 2"), "direct");
}

TEST_F(GpuMemory, CallsWaitForTheStreamsThatUseTheirTensors) {
  const gpu::ContextScope scope(kGpu);
  const SideStream side;
  const Part weights = gpu_source("w", {64, 64});
  const Part out = gpu_destination("w", {64, 64});
  Share share = volume.share("model", {weights});
  Subscription subscription = client.subscribe("model", {out});
  std::uint64_t version = 0;
  for (const auto& [stream, named] : std::vector<std::pair<CUstream, CudaStreams>>{
           {side.handle, {{kGpu, side.handle}}},
           {side.handle, {{.handle = side.handle}}},
           {side.handle, {}},
           {nullptr, {{kGpu, nullptr}}},
           {CU_STREAM_PER_THREAD, {{kGpu, CU_STREAM_PER_THREAD}}}}) {
    SCOPED_TRACE(version);
    share.update(++version, [&] { poison_slowly(weights, stream); }, named);
    EXPECT_TRUE(is_poisoned({"w", client.get("model/w")}));

    share.update(++version, [&] { fill(weights, 1); });
    poison_slowly(out, stream);
    subscription.pull_async({.read = {.streams = named}}).wait();
    CUDA_CALL(cuStreamSynchronize, stream);
    EXPECT_TRUE(holds(out, 1));

    poison_slowly(out, stream);
    volume.put(out, {.streams = named});
    EXPECT_TRUE(is_poisoned({"w", client.get("w")}));

    poison_slowly(out, stream);
    client.get({"model/w", out.tensor}, {.streams = named});
    CUDA_CALL(cuStreamSynchronize, stream);
    EXPECT_TRUE(holds(out, 1));
  }
}

TEST_F(GpuMemory, APinnedTensorWaitsForItsGpu) {
  const auto pages = Mapping::anonymous(kMiB);
  const gpu::PinnedPages pinned(kGpu, pages->data(), pages->size());
  const Part staged{"w", {pages->data(), DType::Int32, {64, 64}}};
  const gpu::ContextScope scope(kGpu);
  const SideStream side;
  poison_slowly({"w", {pinned.on(kGpu), DType::Int32, {64, 64}}}, side.handle);
  volume.put(staged, {.streams = {{kGpu, side.handle}}});
  EXPECT_TRUE(is_poisoned({"w", client.get("w")}));
}

TEST_F(GpuMemory, VolumeMemoryIsNotReusedUnderARunningKernel) {
  const gpu::ContextScope scope(kGpu);
  const SideStream busy;
  const SideStream idle;
  const Part source = gpu_source("w", {64, 64});
  poison_slowly({"dropped", volume.empty({64, 64}, DType::Int32, kGpu)}, busy.handle);
  volume.put(source, {.streams = {{kGpu, idle.handle}}});
  CUDA_CALL(cuStreamSynchronize, busy.handle);
  EXPECT_TRUE(holds({"w", client.get("w")}, 1));
}

TEST_F(GpuMemory, AStuckStreamHoldsUpOnlyTheCallsThatNameIt) {
  const Part out = gpu_destination("w", {64, 64});
  volume.put(gpu_source("w", {64, 64}));
  // The first use loads the kernel, for which a real driver may wait for every stream.
  client.get(out);
  poison(out);
  std::promise<void> release;
  std::future<void> released = release.get_future();
  const gpu::ContextScope scope(kGpu);
  const SideStream stuck;
  const SideStream idle;
  CUDA_CALL(
      cuLaunchHostFunc, stuck.handle,
      [](void* gate) { static_cast<std::future<void>*>(gate)->wait_for(Seconds(60)); }, &released);
  EXPECT_TRUE(fails_with(ErrorCode::Timeout, {"'w'", "earlier work on the GPU"}, [&] {
    client.get(out, {.timeout = Seconds(0.1), .streams = {{kGpu, stuck.handle}}});
  }));
  EXPECT_TRUE(fails_with(ErrorCode::Timeout, {"earlier work on the GPU"},
                         [&] { client.get(out, {.timeout = Seconds(0.1)}); }));
  EXPECT_TRUE(is_poisoned(out));
  client.get(out, {.timeout = Seconds(30), .streams = {{kGpu, idle.handle}}});
  EXPECT_TRUE(holds(out, 1));
  release.set_value();
}

TEST_F(GpuMemory, ABackgroundCallDoesNotWaitForLaterWork) {
  const Part out = gpu_destination("w", {64, 64});
  Share share = volume.share("model", {gpu_source("w", {64, 64})});
  share.publish(1);
  std::promise<void> launch;
  const std::future<void> launched = launch.get_future();
  bool holds_back = false;
  // The pull's thread is held here until the later work has been launched.
  const auto parts_changed = [&] {
    if (holds_back) launched.wait();
    return false;
  };
  Subscription subscription =
      client.subscribe("model", [&] { return std::vector{out}; }, {.parts_changed = parts_changed});
  subscription.pull();
  poison(out);
  holds_back = true;
  std::promise<void> release;
  std::future<void> released = release.get_future();
  const gpu::ContextScope scope(kGpu);
  const SideStream side;
  Handle<Report> pull =
      subscription.pull_async({.read = {.timeout = Seconds(20), .streams = {{kGpu, side.handle}}}});
  CUDA_CALL(
      cuLaunchHostFunc, side.handle,
      [](void* gate) { static_cast<std::future<void>*>(gate)->wait_for(Seconds(60)); }, &released);
  launch.set_value();
  EXPECT_NO_THROW(pull.wait());
  release.set_value();
  CUDA_CALL(cuStreamSynchronize, side.handle);
  EXPECT_TRUE(holds(out, 1));
}

TEST_F(GpuMemory, CallsLeaveTheThreadsContextAsItWas) {
  const auto work_keeps_context = [&] {
    CUcontext before = nullptr;
    CUDA_CALL(cuCtxGetCurrent, &before);
    volume.put(gpu_source("w", {8, 8}), {.copy = false});
    EXPECT_TRUE(holds({"w", client.fetch({{.key = "w", .device = kGpu}}).values[0].tensor}, 1));
    EXPECT_TRUE(holds({"w", client_over("tcp").get("w")}, 1));
    CUcontext after = nullptr;
    CUDA_CALL(cuCtxGetCurrent, &after);
    return before == after;
  };
  EXPECT_TRUE(std::async(std::launch::async, work_keeps_context).get());
  const gpu::ContextScope scope(gpu::devices().back().device);
  EXPECT_TRUE(work_keeps_context());
}

TEST_F(GpuMemory, NewMemoryAtAnOldAddressIsRegisteredAnew) {
  // First the case that a real driver cannot skip.
  for (const auto& [storage, keeps_addresses] :
       {std::pair(Storage::Chunks, true), {Storage::Gpu, false}, {Storage::Chunks, false}}) {
    // The views own nothing, so the memory can go while they are bound.
    std::array memory = {blank_tensor({512, 1024}, storage), blank_tensor({512, 1024}, storage)};
    const Part weights{"w", {memory[0].data, DType::Int32, {512, 1024}}};
    const Part out{"w", {memory[1].data, DType::Int32, {512, 1024}}};
    Share share = volume.share("model", {weights});
    Subscription subscription = client.subscribe("model", {out});
    // Chunks may be unmapped while others have them open. A block may not be freed.
    const auto reader = storage == Storage::Chunks ? start_peer() : nullptr;
    if (reader) reader->run("subscribe w 512 1024 1:R 0");
    for (std::uint64_t version = 1; version <= 2; ++version) {
      share.retract();
      const auto before = std::pair(volume.counters(), client.counters());
      for (TensorView& tensor : memory) {
        if (keeps_addresses) {
          remap_chunks(tensor.data, tensor.num_bytes());
          continue;
        }
        void* address = std::exchange(tensor, {}).data;
        tensor = blank_tensor({512, 1024}, storage);
        if (gpu_is_promised() && tensor.data != address)
          GTEST_SKIP() << "the address was not reused";
        ASSERT_EQ(tensor.data, address);
      }
      fill(weights, version);
      share.publish(version);
      subscription.pull();
      EXPECT_TRUE(holds(out, version));
      EXPECT_GT(volume.counters().at("regions_registered"), before.first.at("regions_registered"));
      EXPECT_GT(client.counters().at("regions_registered"), before.second.at("regions_registered"));
      if (reader) {
        EXPECT_EQ(reader->ask("pull 0"), std::to_string(version));
      }
    }
    share.close();
  }
}

TEST_F(GpuMemory, APutCopiesUnlessToldNotTo) {
  const Part source = gpu_source("copied", {16, 16});
  volume.put(source, {.version = 1});
  volume.put(source, {.version = 1});
  volume.put({"live", source.tensor}, {.copy = false});
  fill(source, 2);
  EXPECT_TRUE(holds({"", client.get("copied")}, 1));
  EXPECT_TRUE(holds({"", client.get("live")}, 2));
  EXPECT_TRUE(fails_with(kInvalid, {"'copied'"}, [&] { volume.put(source, {.version = 1}); }));

  const Part held{"held", volume.empty({16, 16}, DType::Int32, kGpu)};
  fill(held, 3);
  const auto regions = volume.counters().at("regions_registered");
  volume.put(held, {.copy = false});
  EXPECT_EQ(volume.counters().at("regions_registered"), regions);
  EXPECT_EQ(start_peer()->ask("get held 16 16 2:S(1) 0 3"), "direct");
}

TEST_F(GpuMemory, AShareSnapshotsAndCastsOnTheGpu) {
  std::vector<float> values(40 * 50);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = 1.0F / static_cast<float>(i + 1);
  TensorView turned = allocate_tensor({40, 50}, DType::Float32, kGpu);
  gpu::copy_bytes(kGpu, turned.data, values.data(), turned.num_bytes());
  turned.strides = {1, 40};
  std::vector<std::byte> expected(2 * values.size());
  convert_floats(bytes_of(turned).data(), DType::Float32, expected.data(), DType::BFloat16, 2000);

  const Part numbers = gpu_source("numbers", {8, 8});
  const Part host = source_part("host", {8, 8});
  Share share = volume.share("model", {{"cast", turned}, numbers, host},
                             {.dtype = DType::BFloat16, .copy = true});
  const Part cast{"cast", allocate_tensor({40, 50}, DType::BFloat16, kGpu)};
  const std::vector outs = {cast, poisoned_part("numbers", {8, 8}),
                            gpu_destination("host", {8, 8})};
  Subscription subscription = client.subscribe("model", outs);
  for (std::uint64_t version = 1; version <= 3; ++version) {
    for (const Part& part : {numbers, host}) fill(part, version);
    share.publish(version);
    for (const Part& part : {numbers, host}) poison(part);
    subscription.pull();
    EXPECT_TRUE(bytes_of(cast.tensor) == expected);
    EXPECT_TRUE(holds(outs[1], version) && holds(outs[2], version));
  }
}

TEST_F(GpuMemory, ACastToInfinityIsRefused) {
  std::vector<float> values(3000, 1);
  values[7] = std::numeric_limits<float>::infinity();
  const TensorView fine = allocate_tensor({3000}, DType::Float32, kGpu);
  const TensorView large = allocate_tensor({3000}, DType::Float32, kGpu);
  gpu::copy_bytes(kGpu, fine.data, values.data(), fine.num_bytes());
  Share share =
      volume.share("model", {{"fine", fine}, {"large", large}}, {.dtype = DType::Float16});
  share.publish(1);
  values[2999] = -1e5F;
  gpu::copy_bytes(kGpu, large.data, values.data(), large.num_bytes());
  EXPECT_TRUE(fails_with(kInvalid, {"'large'", "infinity"}, [&] { share.publish(2); }));
}

TEST_F(GpuMemory, FingerprintsAreThoseOfTheHost) {
  const Part on_gpu = gpu_source("w", {300, 200});
  Share first = volume.share("model", {gpu_source("v", {5, 3}), on_gpu}, {0, 2});
  Share last =
      second.share("model", {source_part("v", {5, 3}), source_part("w", {300, 200})}, {1, 2});
  first.publish(1);
  last.publish(1);
  client.fetch({{"model/v"}, {"model/w"}}, {.verify = true});

  first.update(2, [&] { fill(on_gpu, 2); });
  last.publish(2);
  EXPECT_TRUE(fails_with(ErrorCode::VerifyFailed, {"rank 0 and rank 1", "'w'"},
                         [&] { client.get("model/w"); }));
}

TEST_F(GpuMemory, AChangeOutsideAnUpdateFailsTheRead) {
  const Part part = gpu_source("w", {300, 200});
  Share share = volume.share("model", {part});
  share.publish(1);
  fill(part, 2);
  EXPECT_TRUE(
      fails_with(ErrorCode::VerifyFailed, {"'w' was changed"}, [&] { client.get("model/w"); }));
}

TEST_F(GpuMemory, ElementsOfThreeBytesAreTurnedAndCut) {
  constexpr DType kPacked = DType::Float6E2M3FnX4;
  TensorView host = allocate_tensor({45, 67}, kPacked);
  auto* bytes = static_cast<std::uint8_t*>(host.data);
  for (std::int64_t i = 0; i < host.num_bytes(); ++i) bytes[i] = (i * 37) + (i / 256);
  TensorView turned = allocate_tensor(host.shape, kPacked, kGpu);
  gpu::copy_bytes(kGpu, turned.data, bytes, host.num_bytes());
  turned.strides = host.strides = {1, 45};
  host.data = bytes + (3 * (2 + (5 * 45)));
  host.shape = {41, 59};
  for (const bool copy : {false, true}) {
    volume.put("w", turned, {.copy = copy});
    for (const Device device : {kGpu, Device{}}) {
      const Part out{"w", allocate_tensor(host.shape, kPacked, device), Slice{{2, 5}, host.shape}};
      client.get(out, {.verify = true});
      EXPECT_TRUE(bytes_of(out.tensor) == bytes_of(host)) << copy << device.is_gpu();
    }
  }
}

TEST_F(GpuMemory, ThousandsOfViewsMakeFewRegionsAndOneLaunch) {
  constexpr std::int64_t kViews = 2000;
  const Part source = gpu_source("all", {kViews, 8, 8});
  const Part out = gpu_destination("all", {kViews, 8, 8});
  std::vector<Part> parts;
  std::vector<Part> outs;
  for (std::int64_t i = 0; i < kViews; ++i) {
    parts.push_back({std::to_string(i), view_into(source.tensor, i * 256, {8, 8})});
    outs.push_back({std::to_string(i), view_into(out.tensor, i * 256, {8, 8})});
  }
  const auto regions = [&] {
    return volume.counters().at("regions_registered") + client.counters().at("regions_registered");
  };
  const auto launches = [] {
    return cuda::control() != nullptr ? cuda::control()->census().calls["cuLaunchKernel"] : 0;
  };
  const auto before = std::pair(regions(), launches());
  Share share = volume.share("model", parts);
  share.publish(1);
  const Report report = client.subscribe("model", outs).pull();
  EXPECT_TRUE(holds(out, 1));
  EXPECT_EQ(report.operations, 1);
  EXPECT_EQ(report.staging_bytes, 0);
  // The two allocations, and the reader's room for generation words.
  EXPECT_EQ(regions() - before.first, 3);
  // One copy, the fingerprints at the publish, the lease and its confirmation, and the reader's
  // samples of what it now holds.
  EXPECT_LE(launches() - before.second, 1 + 3 + 1);
}

TEST_F(GpuMemory, FreeingWaitsUntilImportersHaveClosed) {
  const auto reader = start_peer();
  std::weak_ptr<void> memory;
  {
    const Part source = gpu_source("w", {64, 64});
    memory = source.tensor.owner;
    volume.put(source, {.copy = false});
  }
  EXPECT_EQ(reader->ask("get w 64 64 1:R 0 1"), "direct");
  ASSERT_TRUE(eventually([&] { return volume.counters().at("leases") == 0; }));
  reader->freeze();
  auto deleted = std::async(std::launch::async, [&] { return client.delete_key("w"); });
  ASSERT_TRUE(eventually([&] { return !client.exists("w"); }));
  std::this_thread::sleep_for(Seconds(0.2));
  EXPECT_FALSE(memory.expired());
  reader->thaw();
  EXPECT_TRUE(deleted.get());
  EXPECT_TRUE(eventually([&] { return memory.expired(); }));

  volume.put(gpu_source("w", {64, 64}));
  EXPECT_EQ(reader->ask("get w 64 64 1:R 0 1"), "direct");
  volume.close();
  EXPECT_EQ(times_logged("does not let go"), 0);
}

TEST_F(GpuMemory, ACancelledKernelWritesNothingLater) {
  const Part out = gpu_destination("w", {1024, 1024});
  volume.put(gpu_source("w", {1024, 1024}));
  for (int pause = 0; pause < 10; ++pause) {
    auto read = client.get_async(out);
    std::this_thread::sleep_for(Seconds(pause * pause * 1e-4));
    read.cancel();
    poison(out);
    gpu::await_streams({kGpu}, {}, Deadline(Seconds(60)));
    EXPECT_TRUE(is_poisoned(out));
  }
}

TEST_F(GpuMemory, MemoryThatOthersCannotMapIsStaged) {
  const gpu::ContextScope scope(kGpu);
  CUdeviceptr managed = 0;
  CUdeviceptr pooled = 0;
  CUDA_CALL(cuMemAllocManaged, &managed, 4096, CU_MEM_ATTACH_GLOBAL);
  CUDA_CALL(cuMemAllocAsync, &pooled, 4096, nullptr);
  CUDA_CALL(cuCtxSynchronize);
  const auto own = [](CUdeviceptr address) {
    return std::shared_ptr<void>(gpu::to_pointer(address), [address](void*) {
      gpu::clean_up_in(gpu::primary_context(kGpu), [&] { gpu::driver().release_memory(address); });
    });
  };
  const auto reader = start_peer();
  const Part out = gpu_destination("w", {16, 64});
  std::uint64_t seed = 0;
  for (const auto& memory : {allocate_chunks(1, {.shareable = false}), own(managed), own(pooled)}) {
    const Part source{"w", view_into(memory, 0, {16, 64})};
    fill(source, ++seed);
    volume.put(source, {.copy = false});
    EXPECT_EQ(reader->ask(fmt::format("get w 16 64 1:R 0 {}", seed)), "pack");
    EXPECT_EQ(client.get(out).method, "direct");
    EXPECT_TRUE(holds(out, seed));
  }
}

TEST_F(GpuMemory, SlotsLieOnTheGpuAndAreMappedByOtherProcesses) {
  const auto owner = start_peer();
  owner->run("put w 2600 1024 1:R 0 caller 1");
  for (const Method method : {Method::Pack, Method::Span}) {
    Client strict(registry.address(), {{.require_gpu_direct = true}, method});
    const Part out = poisoned_part("w", {2600, 1024}, Slice{{0, 8}, {2600, 1000}}, Storage::Gpu);
    const Report report = strict.get(out);
    EXPECT_TRUE(holds(out, 1));
    EXPECT_EQ(report.method, to_string(method));
    EXPECT_EQ(report.operations, 2) << "one launch for each slot";
  }
  EXPECT_EQ(owner->counter("staging_bytes") % (8 * kMiB), 0);
}

TEST_F(GpuMemory, StagingCanBeForbidden) {
  const Part out = gpu_destination("w", {64, 64});
  volume.put(gpu_source("w", {64, 64}));
  volume.put(source_part("host", {64, 64}));
  const auto refused = [](const std::function<void()>& call) {
    return fails_with(ErrorCode::Unsupported, {"require_gpu_direct"}, call);
  };
  EXPECT_TRUE(refused([&] { client_over("tcp", true).get(out); }));
  EXPECT_TRUE(refused([&] { client_over("local", true).get("w"); }));
  EXPECT_TRUE(refused([&] { client_over("local", true).get({"host", out.tensor}); }));
  EXPECT_TRUE(refused([&] {
    Volume(registry.address(), {{.transports = {"tcp"}, .require_gpu_direct = true}}).put(out);
  }));
  EXPECT_TRUE(fails_with(ErrorCode::Unsupported, {"use auto or pack"},
                         [&] { Client(registry.address(), {.method = Method::Direct}).get("w"); }));
  EXPECT_TRUE(is_poisoned(out));
  EXPECT_EQ(client_over("local", true).get(out).staging_bytes, 0);
  EXPECT_TRUE(holds(out, 1));
}

TEST_F(GpuMemory, BadViewsAndDevicesAreRefused) {
  TensorView beyond = gpu_source("w", {64, 64}).tensor;
  beyond.shape = {65, 64};
  volume.put(source_part("host", {65, 64}));
  for (const bool copy : {false, true}) {
    EXPECT_TRUE(fails_with(kInvalid, {"one allocation"},
                           [&] { volume.put({"w", beyond}, {.copy = copy}); }));
  }
  EXPECT_TRUE(fails_with(kInvalid, {"one allocation"}, [&] { client.get({"host", beyond}); }));
  EXPECT_TRUE(fails_with(kInvalid, {"no GPU cuda:99"},
                         [&] { volume.empty({1}, DType::Int32, Device::cuda(99)); }));
  EXPECT_TRUE(fails_with(ErrorCode::LimitExceeded, {"allocate", "cuda:0"},
                         [&] { allocate_tensor({1 << 20, 1 << 20}, DType::Int32, kGpu); }));
}

TEST_F(GpuMemory, OneGpuReadsAnother) {
  if (gpu::devices().size() < 2) GTEST_SKIP() << "there is only one GPU";
  const auto owner = start_peer();
  owner->run("put block 64 64 1:R 0 caller 1");
  owner->keep_tensors_in(Storage::Chunks);
  owner->run("put chunks 64 64 1:R 0 caller 1");
  volume.put(gpu_source("own", {64, 64}));
  for (const char* key : {"block", "chunks", "own"}) {
    const Part out{key, allocate_tensor({64, 64}, DType::Int32, Device::cuda(1))};
    const Report report = client.get(out);
    EXPECT_TRUE(holds(out, 1)) << key;
    // Real GPUs may lack peer access.
    EXPECT_TRUE(report.method == "direct" || gpu_is_promised()) << key;
  }
}

}  // namespace
}  // namespace shardwire::test
