#include "transport/process_memory.hpp"

#include <sys/uio.h>

#include <bit>
#include <cerrno>

namespace shardwire::transport {

int ProcessMemory::probe() const {
  if (pid_ == 0) return ESRCH;
  std::uint64_t found = 0;
  const iovec to{&found, sizeof found};
  const iovec from{std::bit_cast<void*>(nonce_address_), sizeof found};
  const ssize_t count = ::process_vm_readv(pid_, &to, 1, &from, 1, 0);
  if (count != sizeof found) return count < 0 ? errno : EFAULT;
  return found == nonce_ ? 0 : ESRCH;
}

int ProcessMemory::read(RunStream& remote, RunStream& local) const {
  while (remote.remaining() > 0) {
    const std::span<iovec> to = local.peek();
    const std::span<iovec> from = remote.peek();
    // A short count is normal, and may end in the middle of a contiguous run.
    const ssize_t count =
        ::process_vm_readv(pid_, to.data(), to.size(), from.data(), from.size(), 0);
    if (count <= 0) return count < 0 ? errno : EFAULT;
    remote.skip(count);
    local.skip(count);
  }
  return 0;
}

}  // namespace shardwire::transport
