#include "tests/datapath/process_reads.hpp"

#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <utility>
#include <vector>

shardwire::test::ProcessReads& shardwire::test::process_reads() {
  static ProcessReads reads;
  return reads;
}

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
ssize_t process_vm_readv(pid_t pid, const iovec* local, unsigned long local_count,
                         const iovec* remote, unsigned long remote_count,
                         unsigned long flags) noexcept {
  auto& reads = shardwire::test::process_reads();
  if (reads.denied) {
    errno = EPERM;
    return -1;
  }
  const bool is_block = local_count > 0 && local->iov_len > sizeof(std::uint64_t);
  if (is_block) {
    const std::lock_guard lock(reads.mutex);
    if (reads.before_next_block) std::exchange(reads.before_next_block, nullptr)();
  }
  std::vector<iovec> clipped;
  if (std::size_t room = reads.longest; room != SIZE_MAX) {
    clipped.assign(local, local + local_count);
    for (iovec& piece : clipped) room -= piece.iov_len = std::min(piece.iov_len, room);
    local = clipped.data();
  }
  const ssize_t count =
      ::syscall(SYS_process_vm_readv, pid, local, local_count, remote, remote_count, flags);
  if (is_block && count > 0) reads.bytes += count;
  return count;
}
