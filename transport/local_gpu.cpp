#include "transport/local_gpu.hpp"

#include <unistd.h>

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>

#include "core/checked.hpp"
#include "core/log.hpp"
#include "gpu/copy.hpp"
#include "gpu/ipc.hpp"
#include "net/socket.hpp"

namespace shardwire::transport {
namespace {

constexpr std::size_t kChunksPerRequest = 64;

class GpuRegistration final : public Registration {
 public:
  GpuRegistration(const Memory& memory, Access access) : Registration(memory) {
    if (!is_published(access)) return;
    const gpu::Allocation allocation = gpu::find_allocation(memory.data, memory.size);
    const gpu::Uuid& uuid = gpu::facts_of(memory.device).uuid;
    wire::LocalRegionT region;
    region.address = std::bit_cast<std::uint64_t>(memory.data);
    region.gpu = std::make_unique<wire::LocalGpuT>();
    region.gpu->uuid.assign(uuid.begin(), uuid.end());
    if (allocation.kind == gpu::Allocation::Kind::Block) {
      region.gpu->handle = gpu::export_block(allocation);
    } else if (allocation.kind == gpu::Allocation::Kind::Chunks) {
      for (const auto& chunk : allocation.chunks) region.gpu->chunk_sizes.push_back(chunk.size);
    }
    description_ = net::encode(region);
  }

  [[nodiscard]] Bytes describe() const override { return description_; }
  [[nodiscard]] bool is_lent() const override { return true; }
  [[nodiscard]] bool takes_any_source() const override { return false; }

 private:
  Bytes description_;
};

class GpuMemory final : public RemoteMemory {
 public:
  GpuMemory(const RegionDescription& region, wire::LocalRegionT details,
            std::shared_ptr<net::Connection> connection, std::string peer)
      : RemoteMemory(region.id, region.size, kGpuLink),
        details_(std::move(details)),
        connection_(std::move(connection)),
        peer_(std::move(peer)) {
    std::int64_t offset = 0;
    for (const std::int64_t size : details_.gpu->chunk_sizes) {
      chunk_offsets_.push_back(std::exchange(offset, checked_add(offset, size)));
    }
    if (details_.gpu->uuid.size() != uuid_.size() || (offset != 0 && offset != region.size)) {
      invalid("{} described its GPU memory wrongly", peer_);
    }
    std::ranges::copy(details_.gpu->uuid, uuid_.begin());
  }

  const LinkModel& model_into(Device device, const Deadline& deadline) override {
    if (!device.is_gpu()) return kStagedGpuLink;
    std::unique_lock lock(mutex_);
    if (!opened_.contains(device)) {
      lock.unlock();
      gpu::Imported memory = try_open(device, deadline);
      lock.lock();
      opened_.try_emplace(device, std::move(memory));
    }
    return opened_.at(device) != nullptr ? kGpuLink : kStagedGpuLink;
  }

  [[nodiscard]] const std::byte* on(Device device) const {
    const std::lock_guard lock(mutex_);
    return opened_.at(device).get();
  }

 private:
  gpu::Imported try_open(Device device, const Deadline& deadline) {
    try {
      return open(device, deadline);
    } catch (const Error& error) {
      if (!is_transport_failure(error)) throw;
      static OnceLog once;  // For each reason, however many owners and regions have it.
      once.log(to_string(device) + error.what(), LogLevel::Warning,
               fmt::format("CUDA IPC cannot map memory of {} on {}, so it is read through a NIC "
                           "or else through pinned host memory: {}; tensors from cudaMalloc or "
                           "Volume.empty, on a GPU with peer access, can be mapped",
                           peer_, to_string(device), error.what()));
      return nullptr;
    }
  }

  gpu::Imported open(Device device, const Deadline& deadline) {
    const wire::LocalGpuT& details = *details_.gpu;
    if (net::peer_process(connection_->socket()) == ::getpid()) {
      return gpu::open_own(
          device, gpu::find_allocation(std::bit_cast<std::byte*>(details_.address), size()));
    }
    if (!details.handle.empty()) return gpu::open_block(device, uuid_, details.handle);
    if (chunk_offsets_.empty()) {
      fail(ErrorCode::Unsupported, "managed and pooled memory cannot be mapped by other processes");
    }
    return gpu::open_chunks(device, uuid_, details.chunk_sizes, [&](std::size_t first) {
      const auto rest = std::span(chunk_offsets_).subspan(first);
      const auto some = rest.first(std::min(rest.size(), kChunksPerRequest));
      const wire::ChunkListT request{.region = id(), .offsets = {some.begin(), some.end()}};
      return connection_->call(wire::Verb::MapChunks, net::encode(request), deadline).files;
    });
  }

  wire::LocalRegionT details_;
  gpu::Uuid uuid_{};
  std::vector<std::int64_t> chunk_offsets_;
  std::shared_ptr<net::Connection> connection_;
  std::string peer_;
  mutable std::mutex mutex_;
  std::map<Device, gpu::Imported> opened_;  ///< Null where it cannot be opened.
};

}  // namespace

std::unique_ptr<Registration> register_local_gpu(const Memory& memory, Access access) {
  return std::make_unique<GpuRegistration>(memory, access);
}

net::Message share_chunks(const Bytes& request, const RegionTable& table) {
  const auto list = net::decode<wire::ChunkListT>(request);
  if (list.offsets.size() > net::kMaxFilesPerMessage) invalid("too many chunks at once");
  const auto region = table.find(list.region);
  const auto held = region->hold();
  const Memory& memory = region->memory();
  net::Message reply;
  for (const std::int64_t offset : list.offsets) {
    if (!memory.device.is_gpu() || offset < 0 || offset >= memory.size) {
      invalid("the region has no chunk at {}", offset);
    }
    reply.files.push_back(gpu::export_chunk(memory.device, memory.data + offset));
  }
  return reply;
}

std::shared_ptr<RemoteMemory> import_local_gpu(const RegionDescription& region,
                                               wire::LocalRegionT details,
                                               std::shared_ptr<net::Connection> connection,
                                               std::string peer) {
  return std::make_shared<GpuMemory>(region, std::move(details), std::move(connection),
                                     std::move(peer));
}

void copy_between_gpus(const Job& job) {
  const Device device = job.segments.front().destination->memory().device;
  std::vector<gpu::Copy> copies;
  copies.reserve(job.segments.size());
  for (const Segment& segment : job.segments) {
    copies.push_back({static_cast<const GpuMemory*>(segment.source)->on(device),
                      segment.destination->memory().data, segment.copy});
  }
  gpu::run_copies(device, copies);
}

}  // namespace shardwire::transport
