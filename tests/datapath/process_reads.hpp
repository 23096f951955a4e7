#pragma once

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <mutex>

namespace shardwire::test {

/// What a test sees of process_vm_readv, and does to it. Linking this replaces the C library's.
struct ProcessReads {
  std::atomic<bool> denied = std::getenv("SHARDWIRE_TEST_DENY_PROCESS_READS") != nullptr;
  /// Makes the short counts that the kernel gives only at 2 GiB.
  std::atomic<std::size_t> longest = SIZE_MAX;
  std::atomic<std::int64_t> bytes = 0;  ///< Of blocks, not of nonces.
  std::mutex mutex;
  std::function<void()> before_next_block;
};

ProcessReads& process_reads();

}  // namespace shardwire::test
