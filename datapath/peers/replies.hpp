#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "core/concurrency/mailbox.hpp"
#include "net/rpc/connection.hpp"

namespace shardwire::datapath {

/// The replies to requests that were sent side by side, each with the tag of its request. Those
/// that come after this has gone are dropped.
template <class Tag>
class Replies {
 public:
  [[nodiscard]] net::Connection::ReplyHandler handler(Tag tag) const {
    return [mailbox = mailbox_, tag](net::Reply reply) { mailbox->push({tag, std::move(reply)}); };
  }

  /// None if time runs out. Throws Cancelled.
  [[nodiscard]] std::optional<std::pair<Tag, net::Reply>> try_pop(const Deadline& deadline) const {
    return mailbox_->try_pop(deadline);
  }

 private:
  using Box = Mailbox<std::pair<Tag, net::Reply>>;
  std::shared_ptr<Box> mailbox_ = std::make_shared<Box>();
};

}  // namespace shardwire::datapath
