#include "tests/gpu/double/kernel.hpp"

#include <array>
#include <cstring>
#include <sstream>

namespace shardwire {
namespace {

struct Launch {
  const test::cuda::FindWindow* find = nullptr;
  std::array<test::cuda::Window, 2> recent;  ///< For reading, and for writing.
};
thread_local Launch launch;

bool lies_in(const test::cuda::Window& window, std::uint64_t address, std::size_t size) {
  return address >= window.address && address + size <= window.address + window.size;
}

[[noreturn]] void fault(const char* what, std::uint64_t address, std::size_t size, bool write) {
  std::ostringstream text;
  text << what << (write ? " write of " : " read of ") << size << " bytes at 0x" << std::hex
       << address;
  throw test::cuda::KernelFault(text.str());
}

}  // namespace

void* gpu::reach_from_host(std::uint64_t address, std::size_t size, bool write) {
  Launch& current = launch;
  test::cuda::Window& window = current.recent[write ? 1 : 0];
  if ((address & (size - 1)) != 0) fault("a misaligned", address, size, write);
  if (!lies_in(window, address, size)) {
    window = (*current.find)(address, write);
    if (!lies_in(window, address, size)) fault("an illegal", address, size, write);
  }
  if (window.traffic != nullptr) *window.traffic += size;
  return window.bytes + (address - window.address);
}

void test::cuda::run_kernel(std::span<const gpu::Move> moves, std::uint32_t blocks,
                            std::uint32_t threads, const FindWindow& find) {
  launch = {.find = &find};
  gpu::Tile tile;
  // Backwards, since a GPU promises no order.
  for (std::uint32_t block = blocks; block-- > 0;) {
    const gpu::Move& move = gpu::find_job(moves.data(), moves.size(), block);
    const bool tiled = move.kind == gpu::Move::Kind::Transpose;
    if (tiled) std::memset(&tile, 0xee, sizeof tile);
    for (const gpu::Pass pass : {gpu::Pass::Load, gpu::Pass::Store}) {
      for (std::uint32_t thread = 0; thread < threads; ++thread) {
        gpu::run_thread(move, block, thread, pass, tile);
      }
      if (!tiled) break;
    }
  }
}

void test::cuda::run_kernel(std::span<const gpu::QuantizeJob> jobs, std::uint32_t blocks,
                            std::uint32_t threads, const FindWindow& find) {
  using Step = gpu::QuantizeStep;
  launch = {.find = &find};
  for (std::uint32_t block = blocks; block-- > 0;) {
    const gpu::QuantizeJob& job = gpu::find_job(jobs.data(), jobs.size(), block);
    const gpu::QuantizeTask task = gpu::task_of(job, block);
    gpu::Maxima maxima;
    std::memset(&maxima, 0xee, sizeof maxima);
    for (const Step step : {Step::Measure, Step::Fold, Step::Encode}) {
      for (std::uint32_t thread = 0; thread < threads; ++thread) {
        gpu::run_thread(job, task, thread, step, maxima);
      }
    }
  }
}

void test::cuda::run_kernel(std::span<const gpu::HashJob> jobs, std::uint32_t blocks,
                            std::uint32_t threads, const FindWindow& find) {
  launch = {.find = &find};
  for (std::uint32_t index = blocks * threads; index-- > 0;) gpu::run_thread(jobs.front(), index);
}

void test::cuda::run_kernel(std::span<const gpu::DeltaJob> jobs, std::uint32_t blocks,
                            std::uint32_t threads, const FindWindow& find) {
  launch = {.find = &find};
  for (std::uint32_t index = blocks * threads; index-- > 0;) gpu::run_thread(jobs.front(), index);
}

void test::cuda::run_digest_kernel(std::span<const gpu::Move> moves, std::uint32_t blocks,
                                   std::uint32_t threads, const FindWindow& find) {
  launch = {.find = &find};
  for (std::uint32_t block = blocks; block-- > 0;) {
    const gpu::Move& move = gpu::find_job(moves.data(), moves.size(), block);
    std::uint64_t sum = 0;
    for (std::uint32_t thread = 0; thread < threads; ++thread) {
      sum += gpu::digest_share(move, block, thread);
    }
    gpu::add_to_sum(move.result, sum);
  }
}

}  // namespace shardwire
