#include "transport/process_memory.hpp"

#include <bit>
#include <cerrno>

namespace shardwire::transport {

int ProcessMemory::probe() const {
  if (pid_ == 0) return ESRCH;
  std::uint64_t found = 0;
  RunStream remote(layout::Side::Source);
  RunStream local(layout::Side::Destination);
  const StridedCopy word{.run_length = sizeof found};
  remote.add(std::bit_cast<std::byte*>(nonce_address_), word);
  local.add(reinterpret_cast<std::byte*>(&found), word);
  if (const int number = read(remote, local); number != 0) return number;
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
