#include <algorithm>
#include <atomic>
#include <bit>
#include <vector>

#include "net/socket.hpp"
#include "transport/copy_list.hpp"
#include "transport/run_stream.hpp"
#include "transport/tcp.hpp"

namespace shardwire::transport {
namespace {

constexpr std::int64_t kMaxRequestBytes = kGiB;
/// Small enough to stay in the cache between the gather and the send.
constexpr std::int64_t kGatherBytes = 256 * kKiB;

class CopySender final : public net::Payload {
 public:
  CopySender(RequestedCopies request, bool gather)
      : regions_(std::move(request.regions)), gather_(gather) {
    if (request.on_gpu) invalid("GPU memory is served only by packing");
    for (const RequestedCopies::Item& item : request.items) {
      stream_.add(regions_[item.region]->memory().data + item.offset,
                  request.patterns[item.pattern].copy);
    }
    std::ranges::sort(regions_);
    regions_.erase(std::unique(regions_.begin(), regions_.end()), regions_.end());
  }

  [[nodiscard]] std::int64_t size() const override { return stream_.size(); }

  ssize_t pump(int socket) override {
    std::vector<PublishedRegion::Use> holds;
    try {
      for (const auto& region : regions_) holds.push_back(region->hold());
    } catch (const Error&) {
      // The frame cannot be finished. The reader reconnects, and then learns why.
      errno = ESTALE;
      return -1;
    }
    return gather_ ? send_gathered(socket) : send_runs(socket);
  }

 private:
  ssize_t send_runs(int socket) {
    const std::span<iovec> pieces = stream_.peek();
    // A lone word may be a generation word, which its owner changes at any time: read it
    // atomically.
    std::uint64_t word = 0;
    if (stream_.size() == sizeof word && pieces.front().iov_len == sizeof word &&
        std::bit_cast<std::uintptr_t>(pieces.front().iov_base) % sizeof word == 0) {
      word = std::atomic_ref(*static_cast<std::uint64_t*>(pieces.front().iov_base)).load();
      pieces.front().iov_base = &word;
    }
    const ssize_t sent = net::send_some(socket, pieces);
    if (sent > 0) stream_.skip(sent);
    return sent;
  }

  ssize_t send_gathered(int socket) {
    if (unsent_.empty()) {
      buffer_.resize(std::min(kGatherBytes, stream_.remaining()));
      unsent_ = buffer_;
      stream_.exchange(unsent_, false);
    }
    iovec piece{unsent_.data(), unsent_.size()};
    const ssize_t sent = net::send_some(socket, {&piece, 1});
    if (sent > 0) unsent_ = unsent_.subspan(sent);
    return sent;
  }

  std::vector<std::shared_ptr<PublishedRegion>> regions_;
  bool gather_;
  RunStream stream_{layout::Side::Source};
  std::vector<std::byte> buffer_;
  std::span<std::byte> unsent_;
};

}  // namespace

std::shared_ptr<net::Payload> serve_copies(const Bytes& request, const RegionTable& table) {
  const auto list = net::decode<wire::CopyListT>(request);
  return std::make_shared<CopySender>(check_request(list, table, kMaxRequestBytes), list.gather);
}

}  // namespace shardwire::transport
