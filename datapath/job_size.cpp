#include "datapath/job_size.hpp"

#include <algorithm>

namespace shardwire::datapath {

// Each job costs a switch of threads, so small ones grow while there are enough for the window.
std::int64_t job_capacity(const transport::LinkModel& link, std::int64_t bytes_left) {
  constexpr std::int64_t kLargestGrown = 4 * kMiB;
  return std::max(link.job_bytes, std::min(bytes_left / link.window, kLargestGrown));
}

std::int64_t PieceCounter::cut(std::int64_t bytes) {
  std::int64_t pieces = 0;
  while (bytes > 0) {
    if (segments_ == 0 || segments_ == link_->job_segments || is_nearly_full(filled_, capacity_)) {
      capacity_ = job_capacity(*link_, left_);
      filled_ = 0;
      segments_ = 0;
      // Full jobs of this size are counted at once, as a huge copy has billions.
      const std::int64_t steady = std::min(bytes - 1, left_ - (link_->window * capacity_));
      const std::int64_t full_jobs = std::max<std::int64_t>(steady / capacity_, 0);
      pieces += full_jobs;
      bytes -= full_jobs * capacity_;
      left_ -= full_jobs * capacity_;
    }
    const std::int64_t taken = std::min(bytes, capacity_ - filled_);
    bytes -= taken;
    left_ -= taken;
    filled_ += taken;
    ++segments_;
    ++pieces;
  }
  return pieces;
}

}  // namespace shardwire::datapath
