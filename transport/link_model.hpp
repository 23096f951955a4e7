#pragma once

#include <cstddef>
#include <cstdint>

#include "core/limits.hpp"

namespace shardwire::transport {

/// All workers read through the same NICs at once, and those are what bounds a sync. So a span may
/// add a 32nd to the bytes, where it would otherwise double them to save a copy.
inline constexpr std::int64_t kSharedLinkSpareCost = 32;

/// What the cost model knows about a way to some memory. Costs are in the bytes that the link
/// could have moved in the same time.
struct LinkModel {
  bool readable = true;             ///< False if the owner must pack, whatever the cost.
  bool owner_gathers = false;       ///< The link carries strided copies whole, and packs by itself.
  std::int64_t operation_cost = 0;  ///< Of each contiguous run at the source.
  std::int64_t scatter_entries = 1;  ///< Contiguous runs that one operation can fill.
  std::int64_t scatter_cost = 0;     ///< Of each contiguous run at the destination.
  double staging_cost = 1;           ///< Of copying one byte through staging.
  double spare_cost = 1;             ///< Of reading one byte that is not wanted.
  std::int64_t round_trip_cost = 0;  ///< Of asking the owner to pack.
  std::int64_t job_bytes = kMiB;     ///< The size that reads are cut to.
  int window = 4;                    ///< Jobs in progress for each peer.
  std::size_t job_segments = 1024;   ///< The most copies in one job.
  bool gpu_kernel = false;           ///< The destination's GPU does the copying.
  bool stages_gpu = false;           ///< It is not readable because it lies on a GPU.
  bool writable = false;  ///< The link can write this memory one-sidedly: see `Job::write`.

  bool operator==(const LinkModel&) const = default;
};

/// A memfd mapped from the owner: each contiguous run is a plain memory copy.
inline constexpr LinkModel kMappedLink{.job_bytes = 2 * kMiB, .window = 16, .job_segments = 8192};

/// Memory of a GPU that is mapped on the destination's: one kernel launch takes a whole batch.
inline constexpr LinkModel kGpuLink{
    .job_bytes = 16 * kGiB, .window = 2, .job_segments = 1 << 16, .gpu_kernel = true};

/// GPU memory that only its owner can touch, and packs into pinned slots. The costs are a NIC's.
inline constexpr LinkModel kStagedGpuLink{.readable = false,
                                          .operation_cost = 32 * kKiB,
                                          .scatter_entries = 30,
                                          .window = 8,
                                          .stages_gpu = true};

/// process_vm_readv, which pins pages anew for each contiguous run at the source.
inline constexpr LinkModel kProcessLink{.operation_cost = 3 * kKiB,
                                        .scatter_entries = 1024,
                                        .scatter_cost = 64,
                                        .round_trip_cost = 256 * kKiB,
                                        .window = 8};

inline constexpr LinkModel kTcpLink{.owner_gathers = true,
                                    .operation_cost = 4 * kKiB,
                                    .spare_cost = kSharedLinkSpareCost,
                                    .round_trip_cost = 256 * kKiB,
                                    .job_bytes = 4 * kMiB,
                                    .window = 8};

/// A ConnectX NIC does about 2.5 million READs a second, so it takes 20 KiB in each to fill
/// 400 Gb/s. With these costs none is under 32 KiB, which leaves room for other requests.
inline constexpr LinkModel kVerbsLink{.operation_cost = 32 * kKiB,
                                      .scatter_entries = 30,
                                      .staging_cost = 0.8,
                                      .spare_cost = kSharedLinkSpareCost,
                                      .round_trip_cost = 256 * kKiB,
                                      .job_bytes = 4 * kMiB,
                                      .window = 8};

/// UCP has no scatter list for a get. An emulated get costs about as much as a NIC's READ.
inline constexpr LinkModel kUcxLink{.operation_cost = 32 * kKiB,
                                    .spare_cost = kSharedLinkSpareCost,
                                    .round_trip_cost = 256 * kKiB,
                                    .job_bytes = 4 * kMiB,
                                    .window = 8};

/// EFA reads into one buffer at a time. Its costs are taken to be those of other NICs. A GPU has up
/// to four, which the jobs take in turn.
inline constexpr LinkModel kLibfabricLink{.operation_cost = 32 * kKiB,
                                          .spare_cost = kSharedLinkSpareCost,
                                          .round_trip_cost = 256 * kKiB,
                                          .job_bytes = 4 * kMiB,
                                          .window = 8};

}  // namespace shardwire::transport
