#pragma once

#include <functional>
#include <map>
#include <memory>
#include <utility>

#include "core/concurrency/mailbox.hpp"
#include "datapath/peers/data_path.hpp"

namespace shardwire::datapath {

/// Control requests that go to several peers side by side. All callbacks run within `wait`.
class Requests : Immovable {
 public:
  struct Request {
    std::shared_ptr<Peer> peer;
    wire::Verb verb{};
    Bytes body;
    std::function<void(const net::Reply&)> on_reply;
    /// Returns whether to go on waiting. Without it, a silent peer's request is given up.
    std::function<bool(const SourceFailure&)> on_silence;
    /// A connection may have died unnoticed in a fault that is over. So a request that is lost with
    /// its connection is sent once more, if this is set and returns a new one.
    std::function<std::shared_ptr<Peer>()> reconnect;
    /// Until then, a peer that is busy with the request but answers a ping is not silent.
    Clock::time_point may_work_until;
    /// If set, the request is given up once this is true.
    const bool* abandoned = nullptr;
  };

  explicit Requests(DataPath& data_path) : data_path_(data_path) {}

  void send(Request request);
  /// Waits until each request has been answered or given up. False if a silent peer's was given up.
  /// `on_wait` is called often, except while it waits on for a silent peer.
  bool wait(Seconds silence_limit, const Deadline& deadline,
            const std::function<void()>& on_wait = {});
  /// The same, but false where that throws Timeout.
  bool try_wait(Seconds silence_limit, const Deadline& deadline);

 private:
  struct Pending : Request {
    Clock::time_point since = Clock::now();
    bool silent = false;
    SourceHealth::Answered answered = std::make_shared<std::atomic<bool>>();
  };
  using Replies = Mailbox<std::pair<std::size_t, net::Reply>>;

  bool gives_up_silent(Seconds silence_limit);
  void take(std::size_t number, const net::Reply& reply);

  DataPath& data_path_;
  std::shared_ptr<Replies> replies_ = std::make_shared<Replies>();
  std::map<std::size_t, Pending> pending_;
  std::size_t sent_ = 0;
  Clock::time_point last_reply_;
};

}  // namespace shardwire::datapath
