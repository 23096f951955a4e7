#pragma once

#include <sys/types.h>

#include <cstdint>

#include "transport/run_stream.hpp"

namespace shardwire::transport {

/// Another process on this host, read with process_vm_readv.
class ProcessMemory {
 public:
  /// The process holds `nonce` at `nonce_address`, which tells it from a later one with its pid.
  ProcessMemory(pid_t pid, std::uint64_t nonce_address, std::uint64_t nonce)
      : pid_(pid), nonce_address_(nonce_address), nonce_(nonce) {}

  /// 0 if the process can be read and is the one meant, else errno.
  [[nodiscard]] int probe() const;
  /// Copies all of `remote` into `local`. Returns 0, or errno.
  [[nodiscard]] int read(RunStream& remote, RunStream& local) const;

 private:
  pid_t pid_;
  std::uint64_t nonce_address_;
  std::uint64_t nonce_;
};

}  // namespace shardwire::transport
