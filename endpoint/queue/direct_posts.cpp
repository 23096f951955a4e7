#include "endpoint/queue/direct_posts.hpp"

#include <bit>
#include <utility>

#include "core/random.hpp"
#include "transport/process_memory.hpp"

namespace shardwire::endpoint {
namespace {

/// For shorter blocks, the kernel's work on each costs more than the ring's second copy.
constexpr std::int64_t kShortestMeanBlock = 8 * kKiB;

}  // namespace

void DirectPosts::offer(messages::OpenQueueT& request) {
  nonce_ = request.nonce = random_id();
  request.nonce_address = std::bit_cast<std::uint64_t>(&nonce_);
}

void DirectPosts::connect(pid_t owner, messages::QueueOpenedT opened) {
  if (opened.starts.size() != regions_.remote.size() ||
      opened.sizes.size() != regions_.remote.size()) {
    invalid("{} described the wrong number of regions", regions_.peer.label());
  }
  opened_ = std::move(opened);
  addresses_.reserve(kReservedBlocks);
  sources_.reserve(kReservedBlocks);
  destinations_.reserve(kReservedBlocks);
  owner_.reset();
  if (transport::ProcessMemory(owner, opened_.nonce_address, opened_.nonce).probe() == 0) {
    owner_.emplace(owner).start_second_thread();
  }
}

void DirectPosts::disconnect() {
  nonce_ = 0;
  unread_ = {};
}

bool DirectPosts::begin(const Post& post) {
  if (post.bytes == 0 || post.bytes / std::ssize(post.remote) < kShortestMeanBlock) return false;
  if (!post.writes) return owner_ && begin_read(post);
  if (!opened_.reads_sender || !may_write_) return false;
  addresses_.clear();
  for (const Post::LocalPlace& place : post.local) {
    addresses_.push_back(std::bit_cast<std::uint64_t>(local_address(place)));
  }
  return true;
}

bool DirectPosts::begin_read(const Post& post) {
  sources_.clear();
  destinations_.clear();
  for (std::size_t i = 0; i < post.remote.size(); ++i) {
    const auto& [region, offset, length] = post.remote[i];
    if (offset + length > opened_.sizes[region]) return false;
    const auto bytes = static_cast<std::size_t>(length);
    sources_.push_back({std::bit_cast<void*>(opened_.starts[region] + offset), bytes});
    destinations_.push_back({local_address(post.local[i]), bytes});
  }
  unread_ = sources_;
  unfilled_ = destinations_;
  return true;
}

void DirectPosts::read_some(Post& post) {
  post.has_landed = true;
  if (owner_->read_some(unfilled_, unread_) == 0) return;
  // Through the stream, the owner either sends the bytes or says what is wrong.
  post.is_direct = false;
  unread_ = {};
}

}  // namespace shardwire::endpoint
