#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "datapath/peers/data_path.hpp"
#include "datapath/peers/replies.hpp"

namespace shardwire::datapath {

/// Requests to several peers, each of which does no harm if it arrives twice.
///
/// A connection may have died unnoticed in a fault that is over, and only a new one will tell. So a
/// request that is lost with its connection is sent once more.
template <class Tag>
class Inquiry : Immovable {
 public:
  using Send = std::function<void(const std::shared_ptr<Peer>&, net::Connection::ReplyHandler)>;

  explicit Inquiry(DataPath& data_path) : data_path_(data_path) {}

  /// Each request needs a tag of its own. A second `send` happens within `try_pop`.
  void ask(Tag tag, std::shared_ptr<Peer> peer, Send send) {
    send(peer, replies_.handler(tag));
    first_tries_.emplace(tag, Try{std::move(peer), std::move(send)});
  }

  void ask(Tag tag, std::shared_ptr<Peer> peer, wire::Verb verb, Bytes body) {
    ask(tag, std::move(peer), [verb, body = std::move(body)](const auto& to, auto handler) {
      to->call(verb, body, std::move(handler));
    });
  }

  /// The next request's last reply. None if time runs out. Throws Cancelled.
  std::optional<std::pair<Tag, net::Reply>> try_pop(const Deadline& deadline) {
    while (auto reply = replies_.try_pop(deadline)) {
      const auto first = first_tries_.extract(reply->first);
      if (!first || !reply->second.error || !first.mapped().peer->lost()) return reply;
      const Try& failed = first.mapped();
      failed.send(data_path_.peer(failed.peer->address()), replies_.handler(reply->first));
    }
    return {};
  }

 private:
  struct Try {
    std::shared_ptr<Peer> peer;
    Send send;
  };

  DataPath& data_path_;
  Replies<Tag> replies_;
  std::map<Tag, Try> first_tries_;
};

}  // namespace shardwire::datapath
