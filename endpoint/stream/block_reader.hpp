#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <thread>

#include "endpoint/stream/stream.hpp"

namespace shardwire::endpoint {

/// Copies blocks out of the process at the other end of a ring, with process_vm_readv. That is one
/// copy where the ring takes two. A second thread shares the long ones.
class BlockReader : Immovable {
 public:
  explicit BlockReader(pid_t pid) : pid_(pid) {}
  ~BlockReader();

  /// The first long read does this by itself, which allocates.
  void start_second_thread();
  /// Copies as much as takes about a millisecond, and drops it from both lists, whose pieces have
  /// the same lengths. Returns 0, or errno.
  int read_some(Pieces& to, Pieces& from);

 private:
  using Lock = std::unique_lock<std::mutex>;

  void read_chunks(Lock& lock);

  pid_t pid_;
  std::mutex mutex_;
  std::condition_variable has_work_;
  Pieces to_;
  Pieces from_;
  std::size_t untaken_bytes_ = 0;  ///< Of this call.
  int chunks_in_progress_ = 0;
  int errno_ = 0;
  bool closing_ = false;
  std::thread second_thread_;
};

}  // namespace shardwire::endpoint
