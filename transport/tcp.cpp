#include "transport/tcp.hpp"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "core/concurrency/thread.hpp"
#include "transport/copy_list.hpp"
#include "transport/run_stream.hpp"

namespace shardwire::transport {
namespace {

constexpr unsigned kMaxStreams = 4;
/// Shorter contiguous runs are received together and then scattered, which beats an iovec each.
constexpr std::int64_t kShortRunBytes = kKiB;
constexpr std::int64_t kBounceBytes = 256 * kKiB;

/// Receives one job's bytes. Once finished, it drops whatever still arrives, which is how a job is
/// cancelled without disturbing the others on its connection.
class CopyReceiver final : public net::Payload {
 public:
  explicit CopyReceiver(Job job) : large_(job.large), done_(std::move(job.done)) {
    for (const Segment& segment : job.segments) {
      stream_.add(segment.destination->memory().data, segment.copy);
    }
  }

  [[nodiscard]] std::int64_t size() const override { return stream_.size(); }

  ssize_t pump(int socket) override {
    const std::lock_guard lock(mutex_);
    const bool in_place = done_ && stream_.size() / stream_.runs() >= kShortRunBytes;
    const ssize_t count = in_place ? receive_in_place(socket) : receive_bounced(socket);
    if (count > 0) received_ += count;
    return count;
  }

  void finish(std::optional<Error> error) {
    std::unique_lock lock(mutex_);
    const auto done = std::exchange(done_, nullptr);
    lock.unlock();
    if (done) done({.error = std::move(error), .operations = 1});
  }

 private:
  ssize_t receive_in_place(int socket) {
    const std::span<iovec> pieces = stream_.peek();
    const ssize_t count = ::readv(socket, pieces.data(), static_cast<int>(pieces.size()));
    if (count > 0) stream_.skip(count);
    return count;
  }

  ssize_t receive_bounced(int socket) {
    thread_local std::vector<std::byte> bounce(kBounceBytes);
    const ssize_t count = ::read(socket, bounce.data(), std::min(kBounceBytes, size() - received_));
    if (count > 0 && done_) stream_.exchange(std::span(bounce).first(count), large_);
    return count;
  }

  std::mutex mutex_;
  RunStream stream_{layout::Side::Destination};
  std::int64_t received_ = 0;
  bool large_;
  std::function<void(Outcome)> done_;
};

class TcpChannel final : public Channel {
 public:
  TcpChannel(net::Network network, const Remote& remote)
      : network_(std::move(network)),
        peer_(remote.label),
        addresses_(net::resolve(net::HostPort::parse(remote.address))),
        max_streams_(std::min(kMaxStreams, usable_processors())) {}

  std::vector<std::shared_ptr<RemoteMemory>> import(std::span<const RegionDescription> regions,
                                                    const Deadline& /*deadline*/) override {
    std::vector<std::shared_ptr<RemoteMemory>> imported;
    for (const RegionDescription& region : regions) {
      imported.push_back(std::make_shared<RemoteMemory>(region.id, region.size, kTcpLink));
    }
    return imported;
  }

  JobId read(Job job) override {
    CopyListWriter request;
    request.list().gather = job.gather;
    for (const Segment& segment : job.segments) request.add({segment.source->id()}, segment.copy);
    const auto receiver = std::make_shared<CopyReceiver>(std::move(job));
    std::unique_lock lock(mutex_);
    const Stream stream = least_busy_stream();
    const JobId id = ++last_job_;
    std::erase_if(jobs_, [](const auto& entry) { return entry.second.expired(); });
    jobs_.emplace(id, receiver);
    lock.unlock();

    ++*stream.requests;
    stream.connection->call(
        wire::Verb::ReadCopies, net::encode(request.list()),
        [receiver, requests = stream.requests](net::Reply reply) {
          --*requests;
          receiver->finish(std::move(reply.error));
        },
        receiver);
    return id;
  }

  void cancel(JobId job) override {
    std::unique_lock lock(mutex_);
    const auto entry = jobs_.find(job);
    const auto receiver = entry != jobs_.end() ? entry->second.lock() : nullptr;
    lock.unlock();
    if (receiver) receiver->finish(Error(ErrorCode::Cancelled, "the read was cancelled"));
  }

  [[nodiscard]] bool healthy() const override {
    const std::lock_guard lock(mutex_);
    return std::ranges::none_of(streams_,
                                [](const Stream& stream) { return stream.connection->closed(); });
  }

 private:
  struct Stream {
    std::shared_ptr<net::Connection> connection;
    std::shared_ptr<std::atomic<int>> requests = std::make_shared<std::atomic<int>>();
  };

  /// Further streams are dialled only once the first is busy, so small readers cost one socket.
  Stream least_busy_stream() {
    const auto best =
        std::ranges::min_element(streams_, {}, [](const Stream& s) { return s.requests->load(); });
    if (best != streams_.end() && (*best->requests == 0 || streams_.size() == max_streams_)) {
      return *best;
    }
    return streams_.emplace_back(Stream{net::Connection::dial(network_, addresses_, peer_)});
  }

  net::Network network_;
  std::string peer_;
  std::vector<net::SocketAddress> addresses_;
  std::size_t max_streams_;

  mutable std::mutex mutex_;
  std::vector<Stream> streams_;
  JobId last_job_ = 0;
  std::unordered_map<JobId, std::weak_ptr<CopyReceiver>> jobs_;
};

class TcpTransport final : public Transport {
 public:
  explicit TcpTransport(net::Network network) : network_(std::move(network)) {}

  [[nodiscard]] std::string_view name() const override { return "tcp"; }

  std::unique_ptr<Registration> register_memory(const Memory& memory, Access /*access*/) override {
    return std::make_unique<Registration>(memory);
  }

  std::shared_ptr<Channel> connect(const Remote& remote, const Handshake& handshake,
                                   const Deadline& /*deadline*/) override {
    handshake({});
    return std::make_shared<TcpChannel>(network_, remote);
  }

  Accepted accept(ByteSpan /*offer*/) override { return {}; }

 private:
  net::Network network_;
};

}  // namespace

std::unique_ptr<Transport> make_tcp_transport(const net::Network& network) {
  return std::make_unique<TcpTransport>(network);
}

}  // namespace shardwire::transport
