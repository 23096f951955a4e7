#include "endpoint/stream/block_reader.hpp"

#include <algorithm>
#include <array>
#include <cerrno>

#include "core/concurrency/thread.hpp"
#include "core/limits.hpp"

namespace shardwire::endpoint {
namespace {

constexpr std::size_t kBytesPerCall = 8 * kMiB;
/// Below this, waking the second thread costs more than it gains.
constexpr std::size_t kBytesToShare = 512 * kKiB;
constexpr std::size_t kBytesPerChunk = 128 * kKiB;
constexpr std::size_t kPiecesPerChunk = 32;

}  // namespace

BlockReader::~BlockReader() {
  if (!second_thread_.joinable()) return;
  {
    const Lock lock(mutex_);
    closing_ = true;
  }
  has_work_.notify_one();
  second_thread_.join();
}

void BlockReader::start_second_thread() {
  if (second_thread_.joinable()) return;
  second_thread_ = start_thread("shardwire-copy", [this] {
    Lock lock(mutex_);
    while (!closing_) {
      has_work_.wait(lock, [this] { return closing_ || untaken_bytes_ > 0; });
      read_chunks(lock);
    }
  });
}

int BlockReader::read_some(Pieces& to, Pieces& from) {
  std::size_t bytes = 0;
  for (std::size_t i = 0; i < to.size() && bytes < kBytesPerCall; ++i) bytes += to[i].iov_len;
  if (bytes >= kBytesToShare) start_second_thread();
  Lock lock(mutex_);
  to_ = to;
  from_ = from;
  untaken_bytes_ = std::min(bytes, kBytesPerCall);
  errno_ = 0;
  if (bytes >= kBytesToShare) {
    lock.unlock();
    has_work_.notify_one();
    lock.lock();
  }
  read_chunks(lock);
  // The last chunk ends sooner than a sleeper would wake.
  while (chunks_in_progress_ > 0) {
    lock.unlock();
    std::this_thread::yield();
    lock.lock();
  }
  to = to_;
  from = from_;
  return errno_;
}

void BlockReader::read_chunks(Lock& lock) {
  std::array<iovec, kPiecesPerChunk> to{};
  std::array<iovec, kPiecesPerChunk> from{};
  while (untaken_bytes_ > 0) {
    const std::size_t most = std::min(untaken_bytes_, kBytesPerChunk);
    std::size_t bytes = 0;
    std::size_t count = 0;
    for (; count < kPiecesPerChunk && bytes < most; ++count) {
      const std::size_t length = std::min(most - bytes, to_.front().iov_len);
      to[count] = {to_.front().iov_base, length};
      from[count] = {from_.front().iov_base, length};
      skip_bytes(to_, length);
      skip_bytes(from_, length);
      bytes += length;
    }
    untaken_bytes_ -= bytes;
    ++chunks_in_progress_;
    lock.unlock();
    const ssize_t copied = ::process_vm_readv(pid_, to.data(), count, from.data(), count, 0);
    const int number = copied < 0 ? errno : EFAULT;
    lock.lock();
    --chunks_in_progress_;
    if (copied != static_cast<ssize_t>(bytes)) {
      errno_ = number;
      untaken_bytes_ = 0;
    }
  }
}

}  // namespace shardwire::endpoint
