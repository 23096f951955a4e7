#pragma once

#include <cstdint>

#include "gpu/kernels/copy.hpp"

// What the threads of the kernel do that copies values between a delta and a slot's bytes.
// datapath/delta/codec.hpp has the format. It compiles for the host too, where it can be tested.
namespace shardwire::gpu {

/// Records can be read only in order. So the host notes a decoder's state every so often, and a
/// thread goes from one such checkpoint to the next.
struct alignas(16) DeltaCheckpoint {
  std::uint32_t in_delta = 0;
  std::uint32_t in_slot = 0;
  std::uint32_t left = 0;    ///< Of the values of a record that has begun.
  std::uint32_t length = 0;  ///< Of the last record.
};

/// The only job of its launch.
struct DeltaJob {
  std::uint64_t checkpoints = 0;  ///< The last is the delta's end.
  std::uint64_t delta = 0;
  std::uint64_t slot = 0;
  std::uint32_t count = 0;  ///< Of the checkpoints.
  bool patches = false;     ///< Whether the values go to the slot, or come from there.
};

SHARDWIRE_KERNEL_CODE std::uint32_t read_varint(std::uint64_t delta, std::uint32_t& offset) {
  std::uint64_t number = 0;
  for (std::uint32_t shift = 0;; shift += 7) {
    const std::uint64_t byte = unit_at<const std::uint8_t>(delta + offset++);
    number |= (byte & 0x7fU) << shift;
    if (byte < 0x80) return static_cast<std::uint32_t>(number);
  }
}

SHARDWIRE_KERNEL_CODE void run_thread(const DeltaJob& job, std::uint32_t index) {
  if (index + 1 >= job.count) return;
  const std::uint64_t first = job.checkpoints + (std::uint64_t{index} * sizeof(DeltaCheckpoint));
  DeltaCheckpoint at = unit_at<const DeltaCheckpoint>(first);
  const std::uint32_t end = unit_at<const DeltaCheckpoint>(first + sizeof at).in_delta;
  for (; at.in_delta < end; ++at.in_delta, ++at.in_slot, --at.left) {
    if (at.left == 0) {
      const std::uint32_t header = read_varint(job.delta, at.in_delta);
      if (header % 2 == 1) at.length = read_varint(job.delta, at.in_delta);
      at.in_slot += header / 2;
      at.left = at.length;
    }
    const std::uint64_t in_delta = job.delta + at.in_delta;
    const std::uint64_t in_slot = job.slot + at.in_slot;
    unit_at<std::uint8_t>(job.patches ? in_slot : in_delta) =
        unit_at<const std::uint8_t>(job.patches ? in_delta : in_slot);
  }
}

}  // namespace shardwire::gpu
