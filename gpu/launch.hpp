#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "core/immovable.hpp"
#include "gpu/kernels/copy.hpp"
#include "shardwire/device.hpp"

namespace shardwire::gpu {

class TableRoom;

/// Copies and launches that run in order, on a stream of their own, with one wait for them all.
/// The host memory that they name must outlive `run`.
class Queue : Immovable {
 public:
  /// What `fill` has queued has finished when this returns or throws.
  static void run(Device device, const std::function<void(Queue&)>& fill);

  /// GPU memory that lasts as long as the queue. It is not cleared.
  std::byte* reserve(std::size_t size);
  void copy(void* destination, const void* source, std::size_t size);
  template <class Item>
  std::byte* upload(std::span<Item> items) {
    std::byte* there = reserve(items.size_bytes());
    copy(there, items.data(), items.size_bytes());
    return there;
  }

  template <class Job>
  void launch(Kernel kernel, std::vector<Job> jobs, std::uint32_t blocks) {
    const auto kept = std::make_shared<const std::vector<Job>>(std::move(jobs));
    kept_.push_back(kept);
    if (blocks > 0) launch_table(kernel, upload(std::span(*kept)), kept->size(), blocks);
  }
  void launch(Kernel kernel, std::vector<Move> moves);

 private:
  explicit Queue(Device device) : device_(device) {}
  void launch_table(Kernel kernel, std::byte* table, std::uint32_t jobs, std::uint32_t blocks);

  Device device_;
  void* stream_ = nullptr;
  std::shared_ptr<TableRoom> room_;
  std::vector<std::shared_ptr<const void>> kept_;
};

}  // namespace shardwire::gpu
