#include "endpoint/queue/posts.hpp"

#include <algorithm>
#include <utility>

#include "core/checked.hpp"

namespace shardwire::endpoint {
namespace {

constexpr std::size_t kMaxQueueDepth = 4096;

using Column = std::span<const std::int64_t>;

std::int64_t entry_of(Column column, std::size_t block) {
  if (column.empty()) return 0;
  return column[column.size() == 1 ? 0 : block];
}

void check_sizes(const Blocks& blocks) {
  const std::size_t count = blocks.local_offsets.size();
  if (count > kMaxBlocksPerPost) {
    fail(ErrorCode::LimitExceeded, "a post may have {} blocks, not {}", kMaxBlocksPerPost, count);
  }
  const auto check = [count](Column column, const char* name, bool is_fine) {
    if (is_fine || column.size() == count) return;
    invalid("a post has {} local_offsets but {} {}", count, column.size(), name);
  };
  check(blocks.remote_offsets, "remote_offsets", false);
  check(blocks.lengths, "lengths", blocks.lengths.size() == 1);
  check(blocks.local_regions, "local_regions", blocks.local_regions.size() <= 1);
  check(blocks.remote_regions, "remote_regions", blocks.remote_regions.size() <= 1);
}

std::size_t region_index(Column column, std::size_t block, std::size_t regions, const char* side) {
  const std::int64_t index = entry_of(column, block);
  if (index < 0 || std::cmp_greater_equal(index, regions)) {
    invalid("block {} is in {} region {}, and the queue has {}", block, side, index, regions);
  }
  return index;
}

void check_range(std::size_t block, std::int64_t offset, std::int64_t length, std::int64_t size,
                 const char* side) {
  if (offset >= 0 && length >= 0 && offset <= size && length <= size - offset) return;
  invalid("block {}, of {} bytes at {}, lies outside its {} region of {} bytes", block, length,
          offset, side, size);
}

}  // namespace

Posts::Posts(EndpointCore& endpoint, const QueueOptions& options)
    : endpoint_(endpoint), timeout_(checked_duration(options.timeout, "timeout")) {
  if (options.depth < 1 || options.depth > kMaxQueueDepth) {
    invalid("depth must be from 1 to {}, not {}", kMaxQueueDepth, options.depth);
  }
  slots_.resize(options.depth);
  for (Post& post : slots_) {
    post.local.reserve(kReservedBlocks);
    post.remote.reserve(kReservedBlocks);
    post.notification.reserve(kReservedNotificationBytes);
  }
  written_.reserve(kReservedBlocks);
}

void Posts::set_way(std::string transport, std::string peer) {
  transport_ = std::move(transport);
  peer_ = std::move(peer);
}

Post& Posts::draft(const QueueRegions& regions, const Blocks& blocks, bool writes) {
  if (next_ - untaken_ == slots_.size()) {
    fail(
        ErrorCode::LimitExceeded,
        "the queue has {} posts whose completions have not been taken; poll it, or raise its depth",
        slots_.size());
  }
  check_sizes(blocks);
  if (untaken_ == next_) in_first_slot_ = next_;  // That slot is the likeliest to be in the cache.
  Post& post = (*this)[next_];
  post.writes = writes;
  post.local.clear();
  post.remote.clear();
  post.bytes = 0;
  post.is_metered = false;
  post.is_direct = post.has_landed = false;
  const QueueRegions::Local* checked = nullptr;
  for (std::size_t i = 0; i < blocks.local_offsets.size(); ++i) {
    const std::size_t here = region_index(blocks.local_regions, i, regions.local.size(), "local");
    const std::size_t there =
        region_index(blocks.remote_regions, i, regions.remote.size(), "remote");
    const QueueRegions::Local& local = regions.local[here];
    const std::int64_t length = entry_of(blocks.lengths, i);
    check_range(i, blocks.local_offsets[i], length, local.window.size, "local");
    check_range(i, blocks.remote_offsets[i], length, regions.remote[there]->size, "remote");
    if (writes) regions.remote[there]->check_writable();
    if (!writes && local.core->constant()) invalid("cannot read into memory that is read-only");
    if (length == 0) continue;
    if (std::exchange(checked, &local) != &local) refuse_stale(*local.window.memory);
    post.local.push_back({here, blocks.local_offsets[i]});
    post.remote.push_back({there, blocks.remote_offsets[i], length});
    post.bytes = checked_add(post.bytes, length);
  }
  if (post.local.size() > 1) refuse_overlap(regions, post);
  return post;
}

void Posts::refuse_overlap(const QueueRegions& regions, const Post& post) {
  written_.clear();
  for (std::size_t i = 0; i < post.local.size(); ++i) {
    const RemoteRange& remote = post.remote[i];
    const auto [space, start] = post.writes ? regions.remote[remote.region]->place()
                                            : regions.local[post.local[i].region].window.place();
    const std::uint64_t begin =
        static_cast<std::uint64_t>(start) + (post.writes ? remote.offset : post.local[i].offset);
    written_.push_back({space, begin, begin + remote.length});
  }
  std::ranges::sort(written_, {},
                    [](const Written& w) { return std::pair(w.address_space, w.begin); });
  const auto overlap = [](const Written& first, const Written& second) {
    return first.address_space == second.address_space && second.begin < first.end;
  };
  if (std::ranges::adjacent_find(written_, overlap) != written_.end()) {
    invalid("the blocks write some bytes of their destination twice");
  }
}

std::uint64_t Posts::add() {
  (*this)[next_].posted_at = Clock::now();
  return next_++;
}

void Posts::end(std::optional<Error> error) {
  Post& post = (*this)[oldest_++];
  const Clock::duration time = Clock::now() - post.posted_at;
  if (error && error->code() == ErrorCode::Cancelled && time >= timeout_) {
    error = Error(ErrorCode::Timeout,
                  fmt::format("timed out after {:g} s {} {}", Seconds(timeout_).count(),
                              post.writes ? "writing to" : "reading from", peer_),
                  error->partial());
  }
  post.error = std::move(error);
  if (post.is_metered) return;
  datapath::TrafficMeter& meter = post.writes ? endpoint_.writes : endpoint_.reads;
  if (post.error) {
    meter.calls.count_failure(post.error->code());
  } else {
    meter.calls.count_success(time);
    meter.add(transport_, post.bytes, time);
  }
}

std::size_t Posts::take(std::span<Completion> completions) {
  const std::size_t count = std::min(completions.size(), oldest_ - untaken_);
  for (Completion& completion : completions.first(count)) {
    completion = {untaken_, std::exchange((*this)[untaken_].error, std::nullopt)};
    ++untaken_;
  }
  return count;
}

}  // namespace shardwire::endpoint
