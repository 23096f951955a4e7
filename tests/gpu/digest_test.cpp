// Digests, fingerprints and deltas of GPU memory: that they are the host's, and what they cost.
#include "gpu/digest.hpp"

#include "datapath/delta/codec.hpp"
#include "datapath/peers/data_path.hpp"
#include "datapath/transfer/transfer.hpp"
#include "engine/memory/sampler.hpp"
#include "gpu/memory.hpp"
#include "layout/copies.hpp"
#include "layout/host_copy.hpp"
#include "tests/engine/changing_model.hpp"
#include "tests/gpu/fixture.hpp"
#include "tests/layout/reference.hpp"

namespace shardwire::test {
namespace {

class GpuDigests : public OnGpu {
 public:
  using Memory = std::vector<std::byte>;

  Memory changed(Memory memory, std::int64_t one_in) {
    for (std::byte& byte : memory) {
      if (dice.one_in(one_in)) byte ^= static_cast<std::byte>(dice.between(1, 255));
    }
    return memory;
  }

  static std::shared_ptr<std::byte> upload(const Memory& memory) {
    auto there = gpu::allocate(kGpu, std::ssize(memory));
    gpu::copy_bytes(kGpu, there.get(), memory.data(), std::ssize(memory));
    return there;
  }

  Dice dice{1};
};

TEST_F(GpuDigests, WindowsHashAsOnTheHost) {
  const Memory memory = changed(Memory(4096), 1);
  const auto there = upload(memory);
  std::vector<gpu::Window> windows;
  for (std::uint16_t place = 0; place < 700; ++place) {
    const auto size = static_cast<std::uint8_t>(dice.pick({1, 2, 3, 4, 8, 16}));
    windows.push_back({static_cast<std::uint64_t>(dice.between(1500, 2500)),
                       dice.one_in(2) ? size : dice.between(-40, 40), 5U + (place % 3U), place,
                       static_cast<std::uint8_t>(dice.between(1, 32 / size)), size});
  }
  const auto hashes = [&](Device device, const std::byte* base) {
    std::vector<gpu::Window> moved = windows;
    for (gpu::Window& window : moved) window.address += gpu::address_of(base);
    std::vector<std::uint64_t> sums = {1, 2, 3};
    engine::add_hashes(device, moved, 5, sums);
    return sums;
  };
  EXPECT_EQ(hashes(kGpu, there.get()), hashes({}, memory.data()));
}

TEST_F(GpuDigests, ADeltaIsFilledAndAppliedAsOnTheHost) {
  constexpr std::int64_t kBytes = 128 * kKiB;
  for (const std::int64_t one_in : {1, 3, 20, 500, 1'000'000'000}) {
    SCOPED_TRACE(one_in);
    const Memory old = changed(Memory(kBytes), 1);
    Memory now = old;
    const auto map = std::make_shared<const datapath::ChangeMap>(
        std::vector<datapath::ChangeMap::Extent>{{now.data(), kBytes, 2}});
    const datapath::Changes changes(map, 1, datapath::Changes(map));
    layout::copy_and_mark({changed(old, one_in).data(), 0, kBytes}, now.data(), now.data(),
                          changes.marks_of(*map->find(now.data(), kBytes)));
    const StridedCopy copy =
        layout::packed({dice.between(0, 63), 0, dice.between(900, 1000), {{120, 1024, 0}}},
                       layout::Side::Destination, 0);
    Memory slot(layout::total_bytes(copy));
    layout::copy_on_host(copy, now.data(), slot.data());
    const auto encode = [&](const std::byte* values) {
      Memory delta(2 * kBytes);
      datapath::DeltaEncoder encoder(changes, 1, values, delta);
      encoder.add(copy, now.data());
      delta.resize(encoder.size());
      return delta;
    };

    Memory records = encode(nullptr);
    const auto checkpoints = datapath::checkpoints_of(records, std::ssize(slot));
    const auto source = upload(now);
    gpu::PlacedBytes piece{source.get(), copy};
    const gpu::Delta delta{{&piece, 1}, std::ssize(slot), records, checkpoints};
    const std::uint64_t digest = layout::digest_run(slot.data(), slot.size(), 0);
    EXPECT_EQ(gpu::fill_delta(kGpu, delta), digest);
    EXPECT_TRUE(records == encode(slot.data()));

    const auto destination = upload(old);
    piece.data = destination.get();
    EXPECT_EQ(gpu::apply_delta(kGpu, delta), digest);
    Memory expected = old;
    layout::copy_on_host(layout::reversed(copy), slot.data(), expected.data());
    Memory got(kBytes);
    gpu::copy_bytes(kGpu, got.data(), destination.get(), kBytes);
    EXPECT_TRUE(got == expected);
  }
}

TEST_F(GpuDigests, ADamagedDeltaIsRefusedOrDoesWhatItWouldOnTheHost) {
  int refused = 0;
  const auto there = gpu::allocate(kGpu, 64);
  const gpu::PlacedBytes piece{there.get(), {.run_length = 64}};
  for (int round = 0; round < 1000; ++round) {
    Memory records = changed(Memory(5 * dice.between(1, 8), std::byte{3}), dice.between(4, 40));
    std::vector<gpu::DeltaCheckpoint> checkpoints;
    if (attempt([&] { checkpoints = datapath::checkpoints_of(records, 64); })) {
      ++refused;
      continue;
    }
    Memory slot(64);
    datapath::DeltaDecoder(records).patch(slot.data(), 64, {}, 0);
    gpu::clear(kGpu, there.get(), 64);
    ASSERT_EQ(gpu::apply_delta(kGpu, {{&piece, 1}, 64, records, checkpoints}),
              layout::digest_run(slot.data(), 64, 0));
  }
  EXPECT_GT(refused, 100);
  EXPECT_LT(refused, 900);
}

/// What only the double counts.
class GpuCosts : public OnGpu {
 public:
  void SetUp() override {
    if (control == nullptr) GTEST_SKIP() << "a real driver does not count";
  }

  struct Cost {
    std::uint64_t host_bytes;
    std::uint64_t waits;
  };
  Cost cost_of(const std::function<void()>& call) const {
    cuda::Census before = control->census();
    call();
    cuda::Census after = control->census();
    return {after.host_traffic - before.host_traffic,
            after.calls["cuStreamSynchronize"] - before.calls["cuStreamSynchronize"]};
  }

  cuda::Control* control = cuda::control();
};

TEST_F(GpuCosts, VerifyingMovesNoTensorToTheHostAndWaitsAFewTimes) {
  constexpr std::int64_t kKeys = 400;
  const Part source = gpu_source("all", {kKeys, 64, 128});
  const Part out = gpu_destination("all", {kKeys, 64, 128});
  const auto views = [](const Part& all) {
    std::vector<Part> parts;
    parts.reserve(kKeys);
    for (std::int64_t i = 0; i < kKeys; ++i) {
      parts.push_back({std::to_string(i),
                       {static_cast<std::int32_t*>(all.tensor.data) + (i * 64 * 128),
                        DType::Int32,
                        {64, 128}}});
    }
    return parts;
  };
  // Two replicas, which the reader compares too.
  Share first = volume.share("model", views(source), {.rank = 0, .world_size = 2, .digest = true});
  Share last = second.share("model", views(source), {.rank = 1, .world_size = 2});
  const Cost cost = cost_of([&] {
    first.publish(1);
    last.publish(1);
    client.subscribe("model", views(out)).pull({.read = {.verify = true}});
  });
  EXPECT_TRUE(holds(out, 1));
  // The kernels' tables, and the sums.
  EXPECT_LT(cost.host_bytes, source.tensor.num_bytes() / 10);
  EXPECT_LT(cost.waits, 40);
}

TEST_F(GpuCosts, ADeltaMovesOnlyWhatHasChangedToTheHost) {
  ChangingModel model(2, {1024, 1024});
  Trainers trainers(registry.address(), model, "2:S(0)", {.world_size = 2, .delta = true}, {},
                    Storage::Gpu);
  const std::vector<Part> live = model.parts("2:S(1)", 1, Storage::Gpu);
  Subscription subscription = client.subscribe("model", live);
  subscription.pull();
  model.step(0.01);
  trainers.publish();
  Report report;
  const Cost delta = cost_of([&] { report = subscription.pull(); });
  EXPECT_TRUE(model.is_in(live));
  EXPECT_EQ(report.method, "delta");
  EXPECT_LT(wire_share(report), 0.02);
  // The records go to the owner's GPU for their values, come back, and go to the reader's.
  EXPECT_LT(delta.host_bytes, 4 * report.wire_bytes);

  const Cost check = cost_of([&] { report = subscription.pull(); });
  EXPECT_EQ(report.wire_bytes, 0);
  EXPECT_LT(check.host_bytes, 8 * kKiB) << "of 2 MiB";
}

TEST_F(GpuCosts, ReleasingIdleMemoryLeavesNoneOnTheGpuAndReadsGoOn) {
  using datapath::Access, datapath::DataPath, datapath::PeerBatch, datapath::ReadItem;
  const Part source = gpu_source("w", {64, 64});
  const Part out = gpu_destination("w", {64, 64});
  DataPath owner({});
  DataPath reader({});
  owner.listen({"127.0.0.1"});
  const auto region = [](DataPath& end, const Part& part, Access access) {
    return end.gpu_regions().of(gpu::find_allocation(static_cast<std::byte*>(part.tensor.data), 1),
                                access);
  };
  const auto from = region(owner, source, Access::Published);
  const ReadItem all{
      from->id(), region(reader, out, Access::Destination), {.run_length = 64 * 64 * 4}};
  owner.release_idle_memory();
  const int before = control->census().allocations;
  for (const Method method : {Method::Pack, Method::Span, Method::Pack}) {
    poison(out);
    owner.volume_memory(kGpu).allocate(1);
    PeerBatch batch(reader, owner.address(), {all}, method);
    transfer(reader, std::array{&batch}, Deadline(Seconds(60)));
    EXPECT_TRUE(holds(out, 1));
    EXPECT_GE(control->census().allocations, before + 3) << "a slab, a slot and a table";
    // The owner's slot comes back in a message.
    EXPECT_TRUE(eventually([&] {
      owner.release_idle_memory();
      reader.release_idle_memory();
      return control->census().allocations == before;
    }));
  }
}

}  // namespace
}  // namespace shardwire::test
