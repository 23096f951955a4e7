#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <stdexcept>

#include "gpu/kernels/copy.hpp"
#include "gpu/kernels/delta.hpp"
#include "gpu/kernels/digest.hpp"
#include "gpu/kernels/quantize.hpp"

// The kernels' host build. It needs no toolkit.
namespace shardwire::test::cuda {

/// Addresses that a kernel may use, and the host memory behind them.
struct Window {
  std::uint64_t address = 0;
  std::uint64_t size = 0;
  std::byte* bytes = nullptr;
  std::uint64_t* traffic = nullptr;  ///< If given, each access adds its size to it.
};

/// The window around an address, for reading or for writing. An empty one if there is none.
using FindWindow = std::function<Window(std::uint64_t address, bool write)>;

struct KernelFault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Runs every thread of every block. Throws KernelFault at the first access that is misaligned or
/// outside the windows.
void run_kernel(std::span<const gpu::Move> moves, std::uint32_t blocks, std::uint32_t threads,
                const FindWindow& find);
void run_kernel(std::span<const gpu::QuantizeJob> jobs, std::uint32_t blocks, std::uint32_t threads,
                const FindWindow& find);
void run_kernel(std::span<const gpu::HashJob> jobs, std::uint32_t blocks, std::uint32_t threads,
                const FindWindow& find);
void run_kernel(std::span<const gpu::DeltaJob> jobs, std::uint32_t blocks, std::uint32_t threads,
                const FindWindow& find);
void run_digest_kernel(std::span<const gpu::Move> moves, std::uint32_t blocks,
                       std::uint32_t threads, const FindWindow& find);

}  // namespace shardwire::test::cuda
