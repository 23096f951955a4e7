#include <sys/uio.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <climits>
#include <cstring>
#include <memory>

#include "core/fail.hpp"
#include "core/limits.hpp"
#include "core/log.hpp"
#include "tools/bench/ceilings.hpp"
#include "tools/synthetic/pattern.hpp"
#include "transport/process_memory.hpp"

namespace shardwire::tools::bench {
namespace {

using RowLoop = std::function<void(const Rows&)>;

/// Prefetches the row that lies about a page of useful bytes ahead.
inline void prefetch_ahead(const Rows& rows, std::int64_t row) {
  constexpr std::int64_t kAheadBytes = 4 * kKiB;
  const std::int64_t later = row + 1 + (kAheadBytes / rows.length);
  if (later >= rows.count) return;
  const std::byte* const run = rows.source + (later * rows.source_stride);
  for (std::int64_t at = 0; at < std::min(rows.length, kAheadBytes); at += kCacheLineBytes) {
    __builtin_prefetch(run + at);
  }
}

void memcpy_rows(const Rows& rows, bool prefetch) {
  for (std::int64_t row = 0; row < rows.count; ++row) {
    if (prefetch) prefetch_ahead(rows, row);
    std::memcpy(rows.destination + (row * rows.destination_stride),
                rows.source + (row * rows.source_stride), rows.length);
  }
}

#ifdef __x86_64__
[[gnu::target("avx512f")]] void stream_lines_avx512(std::byte* to, const std::byte* from,
                                                    std::int64_t size) {
  for (std::int64_t at = 0; at < size; at += 64) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to + at), _mm512_loadu_si512(from + at));
  }
}

void stream_lines_sse2(std::byte* to, const std::byte* from, std::int64_t size) {
  for (std::int64_t at = 0; at < size; at += 16) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
  }
}

void stream_rows(const Rows& rows, bool prefetch) {
  const auto stream_lines =
      __builtin_cpu_supports("avx512f") ? stream_lines_avx512 : stream_lines_sse2;
  for (std::int64_t row = 0; row < rows.count; ++row) {
    if (prefetch) prefetch_ahead(rows, row);
    std::byte* const to = rows.destination + (row * rows.destination_stride);
    const std::byte* const from = rows.source + (row * rows.source_stride);
    const auto to_next_line = -std::bit_cast<std::uintptr_t>(to) % kCacheLineBytes;
    const std::int64_t head = std::min<std::int64_t>(to_next_line, rows.length);
    const std::int64_t tail = rows.length - ((rows.length - head) % kCacheLineBytes);
    if (head > 0) std::memcpy(to, from, head);
    stream_lines(to + head, from + head, tail - head);
    if (tail < rows.length) std::memcpy(to + tail, from + tail, rows.length - tail);
  }
  _mm_sfence();
}
#endif

void read_process(pid_t pid, std::span<const iovec> to, std::span<const iovec> from,
                  std::int64_t size) {
  const ssize_t count = ::process_vm_readv(pid, to.data(), to.size(), from.data(), from.size(), 0);
  if (count != size) fail_system("read a volume's memory", count < 0 ? errno : EFAULT);
}

iovec range_at(const std::byte* start, std::int64_t size) {
  return {const_cast<std::byte*>(start), static_cast<std::size_t>(size)};
}

/// As many rows to a call as the kernel takes.
void read_each_row(pid_t pid, const Rows& rows) {
  std::array<iovec, IOV_MAX> from;
  std::array<iovec, IOV_MAX> to;
  const bool joined = rows.destination_stride == rows.length;
  for (std::int64_t first = 0; first < rows.count; first += IOV_MAX) {
    const std::int64_t count = std::min<std::int64_t>(IOV_MAX, rows.count - first);
    for (std::int64_t i = 0; i < count; ++i) {
      from[i] = range_at(rows.source + ((first + i) * rows.source_stride), rows.length);
      to[i] = range_at(rows.destination + ((first + i) * rows.destination_stride), rows.length);
    }
    if (joined) to[0].iov_len *= count;
    read_process(pid, std::span(to).first(joined ? 1 : count), std::span(from).first(count),
                 count * rows.length);
  }
}

/// Reads rows with their gaps into a buffer that stays in the cache, and picks them out of that.
void read_span_and_pick(pid_t pid, const Rows& rows) {
  constexpr std::int64_t kBufferBytes = 256 * kKiB;
  if (rows.count == 1 || rows.source_stride > kBufferBytes / 2) {
    read_each_row(pid, rows);
    return;
  }
  thread_local std::vector<std::byte> buffer(kBufferBytes);
  const std::int64_t together = kBufferBytes / rows.source_stride;
  for (std::int64_t first = 0; first < rows.count; first += together) {
    Rows some = rows;
    some.count = std::min(together, rows.count - first);
    some.source = buffer.data();
    some.destination += first * rows.destination_stride;
    const std::int64_t size = ((some.count - 1) * rows.source_stride) + rows.length;
    const iovec to = range_at(buffer.data(), size);
    const iovec from = range_at(rows.source + (first * rows.source_stride), size);
    read_process(pid, {&to, 1}, {&from, 1}, size);
    memcpy_rows(some, false);
  }
}

/// The process with a volume's pid may be another one, if the volume is in a container.
bool can_read(const VolumeFacts& volume) {
  return transport::ProcessMemory(volume.pid, volume.nonce_address, volume.nonce).probe() == 0;
}

/// The loops of a case, shared by its baselines.
class ThreadedRows {
 public:
  ThreadedRows(const PreparedCase& prepared, PartsByOwner sources)
      : pool_(prepared.pool), sources_(std::move(sources)) {
    std::int64_t bytes = 0;
    for (const std::vector<Part>& parts : prepared.destinations) bytes += total_bytes(parts);
    // Large enough to be worth waking a thread, and small enough to keep all busy to the end.
    const auto share = bytes / static_cast<std::int64_t>(4 * pool_.size());
    rows_ = cut_into_rows(prepared.reshard, sources_, prepared.destinations,
                          std::clamp(share, 256 * kKiB, 2 * kMiB));
  }

  [[nodiscard]] bool strided() const {
    return std::ranges::any_of(rows_, [](const Rows& rows) { return rows.count > 1; });
  }
  void run(const RowLoop& loop) const {
    pool_.run(rows_.size(), [&](std::size_t index) { loop(rows_[index]); });
  }

 private:
  ForkJoinPool& pool_;
  PartsByOwner sources_;
  std::vector<Rows> rows_;
};

Baseline threaded_baseline(std::string name, const std::shared_ptr<ThreadedRows>& rows,
                           RowLoop loop) {
  return {std::move(name), [rows, loop = std::move(loop)] { rows->run(loop); }};
}

PartsByOwner shards_of_volumes(const Reshard& reshard) {
  const Model model = uniform_model(reshard.shape, reshard.dtype, reshard.tensors);
  PartsByOwner shards(reshard.from.world_size());
  for (std::size_t rank = 0; rank < shards.size(); ++rank) {
    shards[rank] = shard_model(model, reshard.from, rank);
  }
  return shards;
}

}  // namespace

PartsByOwner copy_shards(const PreparedCase& prepared, const Allocator& allocate, Device device) {
  PartsByOwner copies = shards_of_volumes(prepared.reshard);
  for (std::vector<Part>& parts : copies) allocate_parts(parts, allocate, device);
  prepared.pool.run(copies.size(), [&](std::size_t rank) { fill_with_pattern(copies[rank]); });
  return copies;
}

std::vector<Baseline> memory_copy_baselines(const PreparedCase& prepared,
                                            const Allocator& allocate) {
  const auto rows = std::make_shared<ThreadedRows>(prepared, copy_shards(prepared, allocate));
  std::vector<Baseline> baselines;
  const auto add = [&](const std::string& name, void (*loop)(const Rows&, bool)) {
    baselines.push_back(
        threaded_baseline(name, rows, [loop](const Rows& some) { loop(some, false); }));
    if (!rows->strided()) return;
    baselines.push_back(threaded_baseline(name + " + prefetch", rows,
                                          [loop](const Rows& some) { loop(some, true); }));
  };
  add("memcpy", memcpy_rows);
#ifdef __x86_64__
  add("streaming stores", stream_rows);
#endif
  return baselines;
}

std::vector<Baseline> process_read_baselines(const PreparedCase& prepared) {
  if (!std::ranges::all_of(prepared.volumes, can_read)) {
    log(LogLevel::Warning, "there is no ceiling to show: process_vm_readv is forbidden here");
    return {};
  }
  PartsByOwner shards = shards_of_volumes(prepared.reshard);
  for (std::size_t rank = 0; rank < shards.size(); ++rank) {
    allocate_parts(shards[rank], [&](const Shape&, DType, Device) {
      return TensorView{.data = std::bit_cast<void*>(prepared.volumes[rank].shards_address)};
    });
  }
  const auto rows = std::make_shared<ThreadedRows>(prepared, std::move(shards));
  const auto baseline = [&](const char* name, void (*read)(pid_t, const Rows&)) {
    return threaded_baseline(name, rows, [read, &volumes = prepared.volumes](const Rows& some) {
      read(volumes[some.volume].pid, some);
    });
  };
  if (!rows->strided()) return {baseline("process_vm_readv", read_each_row)};
  return {baseline("process_vm_readv of rows", read_each_row),
          baseline("process_vm_readv of spans", read_span_and_pick)};
}

}  // namespace shardwire::tools::bench
