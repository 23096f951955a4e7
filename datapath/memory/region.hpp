#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "datapath/memory/remap_watch.hpp"
#include "datapath/transports.hpp"
#include "gpu/memory.hpp"

namespace shardwire::datapath {

using transport::Access;
using transport::Place;
using transport::RegionId;

/// Local memory that is known to the transports. Once it is destroyed, none of them touches it.
/// Destroying a published one may wait for its importers: see `Transports::dispose`.
class Region : Immovable {
 public:
  /// Published memory is registered with every transport now, a destination on first use.
  /// A `watch` that has the memory is told when a transport pins it.
  Region(std::shared_ptr<Transports> transports, const transport::Memory& memory, Access access,
         Hold keep_alive, std::shared_ptr<RemapWatch> watch = {});
  ~Region();

  [[nodiscard]] RegionId id() const { return id_; }
  [[nodiscard]] std::byte* data() const { return memory_.data; }
  [[nodiscard]] std::int64_t size() const { return memory_.size; }
  [[nodiscard]] Device device() const { return memory_.device; }
  /// Whether its memory is known to have gone, even if other memory now has its address: on a GPU
  /// it was freed, and on the host its watch saw a remap.
  [[nodiscard]] bool is_stale() const;

  /// Null for GPU memory that the transport cannot reach, and that has to be staged.
  const transport::Registration* registration(transport::Transport& transport);

  /// For whole pages of the host: pins them on first use, and says where that GPU finds them.
  std::byte* pinned_on(Device device);
  /// Where code on `user` finds it. It lies there, or on the host.
  std::byte* seen_from(Device user) { return user == device() ? data() : pinned_on(user); }

 private:
  void publish();
  std::unique_ptr<transport::Registration> register_host_memory(transport::Transport& transport);
  std::unique_ptr<transport::Registration> register_gpu_memory(transport::Transport& transport);

  Hold keep_alive_;
  std::shared_ptr<Transports> transports_;
  RegionId id_;
  transport::Memory memory_;
  Access access_;
  std::optional<gpu::Allocation> allocation_;
  std::shared_ptr<RemapWatch> watch_;
  std::mutex mutex_;
  std::optional<gpu::PinnedPages> pinned_;
  std::vector<std::pair<transport::Transport*, std::unique_ptr<transport::Registration>>>
      registrations_;
};

/// A region of fresh memory. On the host it is a memfd if published, else private pages.
std::shared_ptr<Region> allocate_region(const std::shared_ptr<Transports>& transports,
                                        std::int64_t size, Access access, Device device = {});

}  // namespace shardwire::datapath
