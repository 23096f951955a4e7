#include <utility>

#include "core/concurrency/mailbox.hpp"
#include "endpoint/queue/carrier.hpp"
#include "endpoint/queue/direct_posts.hpp"
#include "endpoint/stream/stream.hpp"
#include "net/rpc/message.hpp"
#include "net/socket.hpp"

namespace shardwire::endpoint {
namespace {

std::shared_ptr<net::Connection> dial_owner(const QueueParts& queue, bool shared_memory,
                                            const Deadline& deadline) {
  datapath::DataPath& data_path = queue.endpoint->data_path;
  const datapath::PeerAddress& peer = queue.regions.peer;
  if (!shared_memory) {
    return net::Connection::dial(data_path.network(),
                                 net::resolve(net::HostPort::parse(peer.address)), peer.label());
  }
  const auto found = net::decode<messages::QueueOpenedT>(data_path.peer(peer)->call(
      wire::Verb::OpenQueue, net::encode(messages::OpenQueueT{.find_socket = true}), deadline));
  return net::Connection::dial(data_path.network(), {net::SocketAddress::abstract(found.socket)},
                               peer.label());
}

std::unique_ptr<Stream> open_stream(const QueueParts& queue, bool shared_memory,
                                    DirectPosts& direct, const Deadline& deadline) {
  messages::OpenQueueT request{.sender_address = queue.endpoint->data_path.address().address};
  if (shared_memory) direct.offer(request);
  for (const auto& remote : queue.regions.remote) request.regions.push_back(remote->id);
  const auto connection = dial_owner(queue, shared_memory, deadline);
  const auto replies = std::make_shared<Mailbox<net::Reply>>();
  connection->call(wire::Verb::OpenQueue, net::encode(request),
                   [replies, weak = std::weak_ptr(connection)](net::Reply reply) {
                     try {
                       const auto open = reply.error ? nullptr : weak.lock();
                       if (open) reply.message.files.push_back(open->take_socket());
                     } catch (const Error& error) {
                       reply.error = error;
                     }
                     replies->push(std::move(reply));
                   });
  net::Reply reply = replies->pop(deadline, "connecting to " + queue.regions.peer.label());
  if (reply.error) throw Error(*reply.error);
  std::vector<FileDescriptor>& files = reply.message.files;
  if (files.size() != (shared_memory ? 2 : 1)) {
    invalid("{} sent the wrong number of files", queue.regions.peer.label());
  }
  if (!shared_memory) return socket_stream(std::move(files.back()));
  direct.connect(net::peer_process(files.back().get()),
                 net::decode<messages::QueueOpenedT>(reply.message.body));
  return ring_stream(files.front(), std::move(files.back()), false);
}

class StreamCarrier final : public Carrier {
 public:
  StreamCarrier(QueueParts& queue, bool shared_memory, const Deadline& deadline)
      : queue_(queue), posts_(queue.posts), shared_memory_(shared_memory), direct_(queue.regions) {
    request_.reserve(kReservedBlocks + 3);
    answer_.reserve(kReservedBlocks);
    connect(deadline);
  }

  void prepare() override {
    if (stream_) return;
    const CancellableCall call(queue_.calls, queue_.cancels, queue_.timeout);
    connect(call.deadline());
  }

  void start() override { send_some(); }

  bool advance() override {
    if (!posts_.any_in_progress()) return false;
    try {
      const bool sent = send_some();
      return receive_some() || sent;
    } catch (const Error& error) {
      if (stopping_ && stream_->ended_in_order()) {
        disconnect(cancelled_post_error(false));
      } else {
        const Post& oldest = posts_[posts_.oldest()];
        if (oldest.writes && oldest.is_direct) direct_.stop_writing();
        disconnect(make_error(ErrorCode::PeerLost, "lost {}: {}", label(), error.what()));
      }
      return true;
    }
  }

  void stop() override {
    if (stopping_ || !posts_.any_in_progress()) return;
    stopping_ = true;
    stream_->finish();
    // Only this thread writes to local memory, so a plain read needs no word from the owner.
    for (std::uint64_t number = posts_.oldest(); number < unbegun_; ++number) {
      if (posts_[number].writes || posts_[number].notifies) return;
    }
    disconnect(cancelled_post_error(false));
  }

  void abandon() override {
    disconnect(make_error(ErrorCode::PeerLost,
                          "{} does not confirm that a cancelled post has stopped; it may yet get "
                          "the notification, and written bytes may change until it closes the "
                          "region",
                          label()));
  }

  std::optional<pollfd> before_sleep() override {
    return stream_->before_sleep(true, has_bytes_to_send());
  }

 private:
  /// What is arriving of the oldest post's answer.
  enum class Part : std::uint8_t { Nothing, FirstStatus, Data, LastStatus, ErrorText };
  /// So that a call returns soon, however fast the peer is.
  static constexpr int kStepsPerTurn = 8;

  [[nodiscard]] std::string label() const { return queue_.regions.peer.label(); }

  void connect(const Deadline& deadline) {
    stream_ = open_stream(queue_, shared_memory_, direct_, deadline);
    unbegun_ = posts_.next();
  }

  /// Ends every post with `reason`, but for those that the owner has seen nothing of.
  void disconnect(const Error& reason) {
    direct_.disconnect();
    stream_.reset();
    while (posts_.any_in_progress()) {
      const Post& post = posts_[posts_.oldest()];
      const bool begun = posts_.oldest() < unbegun_;
      const bool partial = post.bytes > 0 && (post.writes ? begun : post.has_landed);
      posts_.end(stopping_ && !begun ? cancelled_post_error(false)
                                     : Error(reason.code(), reason.what(), partial));
    }
    unsent_ = {};
    arriving_ = Part::Nothing;
    stopping_ = false;
  }

  void append_blocks(const Post& post, std::vector<iovec>& pieces) const {
    for (std::size_t i = 0; i < post.local.size(); ++i) {
      pieces.push_back({queue_.regions.local[post.local[i].region].data() + post.local[i].offset,
                        static_cast<std::size_t>(post.remote[i].length)});
    }
  }

  [[nodiscard]] bool has_bytes_to_send() const {
    return !stopping_ && (!unsent_.empty() || unbegun_ != posts_.next());
  }

  bool send_some() {
    int steps = 0;
    for (; steps < kStepsPerTurn && has_bytes_to_send(); ++steps) {
      if (unsent_.empty()) begin_request(posts_[unbegun_++]);
      if (direct_.is_reading()) {
        Post& post = posts_[unbegun_ - 1];
        direct_.read_some(post);
        if (direct_.is_reading()) return true;
        header_.direct = post.is_direct ? 1 : 0;
        stream_->send(unsent_, false);
        return true;
      }
      if (!stream_->send(unsent_, false)) break;
    }
    return steps > 0;
  }

  void begin_request(Post& post) {
    if (post.writes) last_write_ = unbegun_ - 1;
    // The owner takes posts in order, and a direct read must not overtake a write.
    post.is_direct = (post.writes || last_write_ < posts_.oldest()) && direct_.begin(post);
    header_ = {static_cast<std::uint32_t>(post.remote.size()),
               static_cast<std::uint32_t>(post.notification.size()), post.writes, post.notifies,
               post.is_direct};
    request_.assign({{&header_, sizeof header_},
                     {post.remote.data(), post.remote.size() * sizeof(RemoteRange)},
                     {post.notification.data(), post.notification.size()}});
    if (post.writes && post.is_direct) request_.push_back(direct_.addresses());
    if (post.writes && !post.is_direct) append_blocks(post, request_);
    unsent_ = request_;
  }

  bool receive_some() {
    bool moved = false;
    for (int steps = 0; steps < kStepsPerTurn && posts_.any_in_progress();) {
      Post& post = posts_[posts_.oldest()];
      if (arriving_ == Part::Nothing) expect(Part::FirstStatus, {&status_, sizeof status_});
      if (!unreceived_.empty() && !stream_->receive(unreceived_)) break;
      moved = true;
      if (unreceived_.empty()) {
        take_part(post);
      } else {
        ++steps;
      }
    }
    return moved;
  }

  void expect(Part part, iovec piece) {
    arriving_ = part;
    answer_.assign({piece});
    unreceived_ = answer_;
    skip_bytes(unreceived_, 0);
  }

  void take_part(Post& post) {
    if (arriving_ == Part::Data) {
      expect(Part::LastStatus, {&status_, sizeof status_});
    } else if (arriving_ == Part::ErrorText) {
      const Error error = net::from_wire({.code = status_.error_code, .message = error_text_});
      end_post(in_context(label(),
                          {error.code(), error.what(), post.has_landed || status_.partial != 0}));
    } else if (status_.error_code != 0) {
      error_text_.resize(status_.text_bytes);
      expect(Part::ErrorText, {error_text_.data(), error_text_.size()});
    } else if (arriving_ == Part::FirstStatus && !post.writes && !post.is_direct) {
      arriving_ = Part::Data;
      post.has_landed = post.bytes > 0;
      answer_.clear();
      append_blocks(post, answer_);
      unreceived_ = answer_;
    } else {
      end_post(std::nullopt);
    }
  }

  void end_post(std::optional<Error> error) {
    if (posts_.oldest() + (unsent_.empty() ? 0 : 1) >= unbegun_) {
      invalid("it answered a post that it cannot have seen");
    }
    arriving_ = Part::Nothing;
    posts_.end(std::move(error));
    if (stopping_ && !posts_.any_in_progress()) disconnect(cancelled_post_error(false));
  }

  QueueParts& queue_;
  Posts& posts_;
  bool shared_memory_;
  DirectPosts direct_;
  std::unique_ptr<Stream> stream_;  ///< There is one while a post is in progress.
  bool stopping_ = false;

  std::uint64_t unbegun_ = 0;  ///< The first post of which nothing was sent.
  std::uint64_t last_write_ = 0;
  PostHeader header_;
  std::vector<iovec> request_;
  Pieces unsent_;

  Part arriving_ = Part::Nothing;
  Status status_;
  std::string error_text_;
  std::vector<iovec> answer_;
  Pieces unreceived_;
};

}  // namespace

std::unique_ptr<Carrier> carry_on_stream(QueueParts& queue, bool shared_memory,
                                         const Deadline& deadline) {
  return std::make_unique<StreamCarrier>(queue, shared_memory, deadline);
}

}  // namespace shardwire::endpoint
