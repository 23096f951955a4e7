#include "verbs/gpu_direct.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "core/concurrency/mailbox.hpp"
#include "core/fail.hpp"
#include "core/random.hpp"
#include "core/text.hpp"
#include "gpu/copy.hpp"
#include "gpu/devices.hpp"
#include "verbs/handshake/timeouts.hpp"
#include "verbs/queues/lane.hpp"

namespace shardwire::verbs {
namespace {

constexpr std::int64_t kTrialBytes = 4 * kKiB;
/// Jobs wait for trials, so one that takes longer than this to fail is repeated that much later.
constexpr Seconds kQuickTrial{0.1};
constexpr std::size_t kMostPinners = 4;
constexpr std::size_t kDevicesShown = 2;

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
    if (const auto outcome = results->try_pop(Deadline(timeouts().trial))) return !outcome->error;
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

/// Null if they are all down.
const Port* active_port(const Hardware& hardware, std::uint32_t device) {
  const auto found = std::ranges::find_if(hardware.ports, [&](const Port& port) {
    return port.device_index == device && port.address().active;
  });
  return found != hardware.ports.end() ? &*found : nullptr;
}

}  // namespace

/// Gives memory its keys. All devices share one dmabuf, which their registrations then hold.
class GpuDirect::Pinning {
 public:
  Pinning(PinnedMemory& memory, const gpu::Allocation& allocation)
      : memory_(&memory), allocation_(&allocation) {
    gpu::prepare_for_nic(allocation);
  }

  static std::string_view name_of(Mechanism mechanism) {
    return mechanism == Mechanism::Dmabuf ? "dmabuf" : "nvidia-peermem";
  }

  void add_keys(std::uint32_t device, Mechanism mechanism) {
    memory_->add_keys(device, mechanism == Mechanism::Dmabuf ? &dmabuf() : nullptr);
  }

 private:
  const gpu::Dmabuf& dmabuf() {
    if (!gpu::facts_of(allocation_->device).exports_dmabuf) {
      fail(ErrorCode::Unsupported,
           "the GPU's driver exports none; install NVIDIA's open kernel modules");
    }
    if (driver().reg_dmabuf_mr == nullptr) {
      fail(ErrorCode::Unsupported, "libibverbs is too old; install rdma-core 34 or later");
    }
    if (!dmabuf_) dmabuf_ = gpu::export_dmabuf(*allocation_);
    return *dmabuf_;
  }

  PinnedMemory* memory_;
  const gpu::Allocation* allocation_;
  std::optional<gpu::Dmabuf> dmabuf_;
};

/// How other threads find a registration, which may end at any time.
struct GpuDirect::Entry {
  gpu::Allocation allocation;
  std::mutex pinning;  ///< Held while keys are added, but not during a trial. Taken first.
  std::mutex mutex;    ///< Never held for long, since the event loop takes it.
  /// Null before and after its life. Either lock keeps it alive.
  PinnedMemory* memory = nullptr;
  std::set<std::uint32_t> queued;  ///< The devices that the pinners have been given.

  bool is_on_request(std::uint32_t device) {
    const std::lock_guard lock(mutex);
    return memory != nullptr && memory->keyed(device) == Keyed::OnRequest;
  }
};

/// A registration that can be found by its id.
class GpuDirect::Listed final : public PinnedMemory {
 public:
  Listed(GpuDirect& list, const gpu::Allocation& allocation, transport::Access access)
      : PinnedMemory(*list.hardware_, list.owner_, allocation, access, ++list.last_id_),
        list_(&list) {
    entry_->allocation = allocation;
    const std::lock_guard lock(list.entries_mutex_);
    list.entries_[remote_keys().id] = entry_;
  }

  ~Listed() override {
    set_found(nullptr);
    const std::lock_guard lock(list_->entries_mutex_);
    list_->entries_.erase(remote_keys().id);
  }

  void set_found(PinnedMemory* memory) const {
    const std::lock_guard pinning(entry_->pinning);
    const std::lock_guard lock(entry_->mutex);
    entry_->memory = memory;
  }

 private:
  GpuDirect* list_;
  std::shared_ptr<Entry> entry_ = std::make_shared<Entry>();
};

GpuDirect::GpuDirect(const Hardware& hardware, Poller& poller, std::uint64_t owner)
    : hardware_(&hardware),
      poller_(&poller),
      owner_(owner),
      pinners_("shardwire-pin", kMostPinners) {}

GpuDirect::Registered GpuDirect::register_memory(const transport::Memory& memory,
                                                 transport::Access access) {
  const gpu::Allocation allocation = gpu::find_allocation(memory.data, memory.size);
  check_fit_for_rdma(allocation);
  auto pinned = std::make_unique<Listed>(*this, allocation, access);
  Pinning pinning(*pinned, allocation);
  const std::vector<Distance>& distances = pinned->remote_keys().distances;
  std::map<Mechanism, std::vector<std::string>> used;
  std::vector<std::string> reasons;
  for (const Distance distance : std::set(distances.begin(), distances.end())) {
    for (std::uint32_t device = 0; device < distances.size(); ++device) {
      if (distances[device] != distance) continue;
      try {
        const Mechanism mechanism = pin(
            allocation.device, device, [&](Mechanism proven) { pinning.add_keys(device, proven); });
        used[mechanism].push_back(hardware_->devices[device]->name());
      } catch (const Error& error) {
        if (!transport::is_transport_failure(error)) throw;
        reasons.emplace_back(error.what());
        // One that is down stays OnRequest, to be used as soon as it comes back.
        if (active_port(*hardware_, device) != nullptr) pinned->refuse(device);
      }
    }
    if (!used.empty()) break;
  }
  if (used.empty()) {
    fail(ErrorCode::Unsupported, "GPUDirect RDMA does not work. {}",
         join(reasons, ". ", kDevicesShown));
  }
  std::vector<std::string> paths;
  paths.reserve(used.size());
  for (const auto& [mechanism, devices] : used) {
    paths.push_back(
        fmt::format("{}, through {}", Pinning::name_of(mechanism), join(devices, ", ")));
  }
  std::string path = join(paths, "; ");
  if (!reasons.empty()) {
    warnings_.log(to_string(memory.device) + path, LogLevel::Warning,
                  fmt::format("{} is reached only by {}. {}", to_string(memory.device), path,
                              join(reasons, ". ", kDevicesShown)));
  }
  pinned->set_found(pinned.get());
  return {std::move(pinned), std::move(path)};
}

void GpuDirect::add_keys(const KeyRequest& request) {
  if (const std::shared_ptr<Entry> entry = find(request.region)) extend(*entry, request.device);
}

KeyReply GpuDirect::serve_keys(const KeyRequest& request) {
  if (request.device >= hardware_->devices.size()) {
    invalid("an RDMA offer names device {} of {}", request.device, hardware_->devices.size());
  }
  const std::shared_ptr<Entry> entry = find(request.region);
  if (!entry) return {.is_gone = true};
  const std::lock_guard lock(entry->mutex);
  if (entry->memory == nullptr || !is_published(entry->memory->access())) return {.is_gone = true};
  if (!gpu::still_allocated(entry->allocation)) return {.is_gone = true};
  const std::uint32_t device = request.device;
  const Keyed keyed = entry->memory->keyed(device);
  if (keyed == Keyed::Yes) return {.chunks = entry->memory->remote_keys().devices[device]};
  if (keyed == Keyed::Refused) return {};
  const auto work = [this, entry, device] {
    attempt([&] { extend(*entry, device); });
    const std::lock_guard ended(entry->mutex);
    entry->queued.erase(device);
  };
  if (!entry->queued.contains(device) && pinners_.submit(work)) entry->queued.insert(device);
  return {.is_pending = true};
}

std::shared_ptr<GpuDirect::Entry> GpuDirect::find(std::uint64_t id) {
  const std::lock_guard lock(entries_mutex_);
  const auto found = entries_.find(id);
  return found != entries_.end() ? found->second : nullptr;
}

void GpuDirect::extend(Entry& entry, std::uint32_t device) {
  if (!entry.is_on_request(device)) return;
  const std::string gpu = to_string(entry.allocation.device);
  const std::string& name = hardware_->devices[device]->name();
  bool is_far = false;
  try {
    pin(entry.allocation.device, device, [&](Mechanism proven) {
      const std::lock_guard pinning(entry.pinning);
      if (!entry.is_on_request(device)) return;
      // Other memory may have taken its address.
      if (!gpu::still_allocated(entry.allocation)) fail(ErrorCode::Unsupported, "it was freed");
      Pinning(*entry.memory, entry.allocation).add_keys(device, proven);
      const std::vector<Distance>& distances = entry.memory->remote_keys().distances;
      is_far = distances[device] != std::ranges::min(distances);
    });
  } catch (const Error& error) {
    {
      const std::lock_guard lock(entry.mutex);
      if (entry.memory == nullptr) return;
      entry.memory->refuse(device);
    }
    warnings_.log(gpu + name, LogLevel::Info,
                  fmt::format("{} does not reach memory of {}. {}", name, gpu, error.what()));
    return;
  }
  if (!is_far) return;
  warnings_.log(gpu, LogLevel::Warning,
                fmt::format("{} is reached through {}, which may be slow: no nearer NIC has a path "
                            "to some peer, as when the fabric isolates its rails",
                            gpu, name));
}

GpuDirect::Mechanism GpuDirect::pin(shardwire::Device gpu, std::uint32_t device,
                                    const std::function<void(Mechanism)>& add) {
  if (active_port(*hardware_, device) == nullptr) {
    fail(ErrorCode::Unsupported, "{} is down", hardware_->devices[device]->name());
  }
  std::vector<std::string> reasons;
  for (const Mechanism mechanism : {Mechanism::Dmabuf, Mechanism::Peermem}) {
    try {
      prove(gpu, device, mechanism);
      add(mechanism);
      return mechanism;
    } catch (const Error& error) {
      if (!transport::is_transport_failure(error)) throw;
      reasons.push_back(fmt::format("By {}: {}", Pinning::name_of(mechanism), error.what()));
    }
  }
  throw Error(ErrorCode::Unsupported, join(reasons, ". "));
}

void GpuDirect::prove(shardwire::Device gpu, std::uint32_t device, Mechanism mechanism) {
  const TrialKey key(gpu, device, mechanism);
  if (is_proven(key)) return;
  const std::lock_guard turn(trials_mutex_);
  if (is_proven(key)) return;
  const Clock::time_point start = Clock::now();
  const std::optional<std::string> failure = try_out(gpu, device, mechanism);
  const std::lock_guard lock(results_mutex_);
  Trial& trial = results_[key];
  trial.has_passed = !failure;
  if (!failure) return;
  trial.failure = *failure;
  trial.refusal.renew(std::max(1.0, (Clock::now() - start) / kQuickTrial));
  throw Error(ErrorCode::Unsupported, *failure);
}

bool GpuDirect::is_proven(const TrialKey& key) {
  const std::lock_guard lock(results_mutex_);
  const Trial& trial = results_[key];
  if (trial.refusal.holds_at(Clock::now())) throw Error(ErrorCode::Unsupported, trial.failure);
  return trial.has_passed;
}

std::optional<std::string> GpuDirect::try_out(shardwire::Device gpu, std::uint32_t device,
                                              Mechanism mechanism) {
  const Device& nic = *hardware_->devices[device];
  std::shared_ptr<std::byte>& block = trial_blocks_[gpu];
  if (!block) block = gpu::allocate(gpu, kGpuPageBytes);
  const gpu::Allocation allocation = gpu::find_allocation(block.get(), kTrialBytes);
  PinnedMemory on_gpu(*hardware_, owner_, allocation, transport::Access::Both, 0);
  Pinning(on_gpu, allocation).add_keys(device, mechanism);
  const auto page = Mapping::anonymous(kTrialBytes);
  const PinnedMemory on_host(*hardware_, owner_, {.data = page->data(), .size = kTrialBytes},
                             transport::Access::Both, {&nic});

  const Port* port = active_port(*hardware_, device);
  if (port == nullptr) fail(ErrorCode::Unsupported, "{} is down", nic.name());
  const Loopback loop(*poller_, *port);
  const bool reads = reads_gpu(loop, on_gpu, on_host);
  if (reads && writes_gpu(loop, on_gpu, on_host)) return std::nullopt;
  return fmt::format(
      "the memory registers, but {} cannot {} it; turn off PCIe ACS and IOMMU translation",
      nic.name(), reads ? "write" : "read");
}

}  // namespace shardwire::verbs
