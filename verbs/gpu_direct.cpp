#include "verbs/gpu_direct.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "core/concurrency/mailbox.hpp"
#include "core/fail.hpp"
#include "core/random.hpp"
#include "core/text.hpp"
#include "gpu/copy.hpp"
#include "gpu/devices.hpp"
#include "verbs/queues/lane.hpp"

namespace shardwire::verbs {
namespace {

constexpr std::int64_t kTrialBytes = 4 * kKiB;
/// Longer than a queue pair takes to give up by itself, unless `devices` says otherwise.
constexpr Seconds kTrialTimeout{5};

using TrialBytes = std::array<std::uint64_t, kTrialBytes / sizeof(std::uint64_t)>;

TrialBytes random_bytes_for_trial() {
  TrialBytes words{};
  std::ranges::generate(words, [seed = random_id()]() mutable { return mix_bits(++seed); });
  return words;
}

/// A port connected to itself.
class Loopback : Immovable {
 public:
  Loopback(Poller& poller, const Port& port)
      : path_{.port = &port, .local = port.address(), .remote = port.address()},
        lane_(Lane::create(poller, port, "itself")),
        served_(QueuePair::for_owner(port, lane_->end().reads_in_flight)) {
    if (!path_.local.active) fail(ErrorCode::Unsupported, "{} is down", path_.local.name);
    served_.connect(path_, lane_->end());
    lane_->connect(path_, served_.end());
  }

  /// Whether a READ of all of `from` into `to` ends well.
  [[nodiscard]] bool read(const PinnedMemory& from, const PinnedMemory& to) const {
    const PeerMemory source(0, from.memory().size, transport::kVerbsLink, from.remote_keys(), {});
    const auto results = std::make_shared<Mailbox<transport::Outcome>>();
    lane_->read(0, {.segments = {{&source, &to, {.run_length = kTrialBytes}}},
                    .done = [results](transport::Outcome end) { results->push(std::move(end)); }});
    // The READ points into this frame, so nothing may unwind it.
    const InterruptScope uninterruptible([] { return false; });
    if (const auto outcome = results->try_pop(Deadline(kTrialTimeout))) return !outcome->error;
    lane_->abandon("the trial was given up");
    results->pop_uninterruptibly();
    return false;
  }

 private:
  Path path_;
  std::shared_ptr<Lane> lane_;
  QueuePair served_;
};

bool reads_gpu(const Loopback& loop, const PinnedMemory& on_gpu, const PinnedMemory& on_host) {
  const TrialBytes sent = random_bytes_for_trial();
  gpu::copy_bytes(on_gpu.memory().device, on_gpu.memory().data, sent.data(), kTrialBytes);
  return loop.read(on_gpu, on_host) &&
         std::memcmp(on_host.memory().data, sent.data(), kTrialBytes) == 0;
}

bool writes_gpu(const Loopback& loop, const PinnedMemory& on_gpu, const PinnedMemory& on_host) {
  const TrialBytes sent = random_bytes_for_trial();
  std::memcpy(on_host.memory().data, sent.data(), kTrialBytes);
  if (!loop.read(on_host, on_gpu)) return false;
  TrialBytes arrived{};
  gpu::flush_remote_writes(on_gpu.memory().device);
  gpu::copy_bytes(on_gpu.memory().device, arrived.data(), on_gpu.memory().data, kTrialBytes);
  return arrived == sent;
}

void check_fit_for_rdma(const gpu::Allocation& allocation) {
  if (allocation.kind == gpu::Allocation::Kind::Managed) {
    fail(ErrorCode::Unsupported, "a NIC cannot reach managed memory; allocate it with cudaMalloc");
  }
  if (!allocation.reaches_nic) {
    fail(ErrorCode::Unsupported,
         "this GPU or this allocation is not fit for GPUDirect RDMA; allocate it with cudaMalloc "
         "or with gpuDirectRDMACapable (in PyTorch: upgrade, or turn expandable_segments off)");
  }
}

}  // namespace

GpuDirect::Registered GpuDirect::register_memory(const transport::Memory& memory,
                                                 transport::Access access) {
  const gpu::Allocation allocation = gpu::find_allocation(memory.data, memory.size);
  check_fit_for_rdma(allocation);
  std::vector<std::string> reasons;
  for (const Mechanism mechanism : {Mechanism::Dmabuf, Mechanism::Peermem}) {
    const std::string_view name = mechanism == Mechanism::Dmabuf ? "dmabuf" : "nvidia-peermem";
    try {
      auto pinned = pin(allocation, mechanism, access);
      prove(memory.device, mechanism);
      return {std::move(pinned), name};
    } catch (const Error& error) {
      if (!transport::is_transport_failure(error)) throw;
      reasons.push_back(fmt::format("By {}: {}", name, error.what()));
    }
  }
  fail(ErrorCode::Unsupported, "GPUDirect RDMA does not work. {}", join(reasons, ". "));
}

std::unique_ptr<PinnedMemory> GpuDirect::pin(const gpu::Allocation& allocation, Mechanism mechanism,
                                             transport::Access access) const {
  gpu::prepare_for_nic(allocation);
  const transport::Memory memory{
      .data = allocation.data, .size = allocation.size, .device = allocation.device};
  if (mechanism == Mechanism::Peermem)
    return std::make_unique<PinnedMemory>(*hardware_, owner_, memory, access);
  if (!gpu::facts_of(allocation.device).exports_dmabuf) {
    fail(ErrorCode::Unsupported,
         "the GPU's driver exports none; install NVIDIA's open kernel modules");
  }
  if (driver().reg_dmabuf_mr == nullptr) {
    fail(ErrorCode::Unsupported, "libibverbs is too old; install rdma-core 34 or later");
  }
  // Each registration holds the buffer, so the file can be closed.
  const gpu::Dmabuf dmabuf = gpu::export_dmabuf(allocation);
  return std::make_unique<PinnedMemory>(*hardware_, owner_, memory, access, &dmabuf);
}

void GpuDirect::prove(shardwire::Device gpu, Mechanism mechanism) {
  const std::lock_guard lock(mutex_);
  const std::pair key(gpu, mechanism);
  if (!failures_.contains(key)) failures_.emplace(key, try_all_devices(gpu, mechanism));
  if (const auto& failure = failures_.at(key)) throw Error(ErrorCode::Unsupported, *failure);
}

std::optional<std::string> GpuDirect::try_all_devices(shardwire::Device gpu, Mechanism mechanism) {
  std::shared_ptr<std::byte>& block = trial_blocks_[gpu];
  if (!block) block = gpu::allocate(gpu, kGpuPageBytes);
  const auto on_gpu =
      pin(gpu::find_allocation(block.get(), kTrialBytes), mechanism, transport::Access::Both);
  const auto page = Mapping::anonymous(kTrialBytes);
  const PinnedMemory on_host(*hardware_, owner_, {.data = page->data(), .size = kTrialBytes},
                             transport::Access::Both);

  std::vector<std::string> failures;
  for (const auto& device : hardware_->devices) {
    const Loopback loop(*poller_,
                        *std::ranges::find(hardware_->ports, device.get(), &Port::device));
    if (!reads_gpu(loop, *on_gpu, on_host)) {
      failures.push_back(device->name() + " cannot read it");
    } else if (!writes_gpu(loop, *on_gpu, on_host)) {
      failures.push_back(device->name() + " cannot write it");
    }
  }
  if (failures.empty()) return std::nullopt;
  return fmt::format(
      "the memory registers, but {}; turn off PCIe ACS and IOMMU translation, or name only other "
      "devices",
      join(failures, ", "));
}

}  // namespace shardwire::verbs
