#pragma once

#include <map>
#include <memory>
#include <string>

#include "core/concurrency/release_signal.hpp"
#include "datapath/peers/packer.hpp"
#include "datapath/transports.hpp"
#include "net/rpc/connection.hpp"

namespace shardwire::datapath {

/// Answers one reader's requests about memory, and passes all others to the layer above.
class OwnerSession final : public net::Session {
 public:
  OwnerSession(std::shared_ptr<Transports> transports, std::shared_ptr<Packer> packer,
               const std::shared_ptr<net::Connection>& connection,
               std::shared_ptr<net::Session> above);
  ~OwnerSession() override;

  void handle(wire::Verb verb, const Bytes& body, const net::Responder& responder) override;

 private:
  Bytes open_channel(const Bytes& body);
  Bytes describe(const Bytes& body);

  std::shared_ptr<Transports> transports_;
  std::shared_ptr<Packer> packer_;
  std::weak_ptr<net::Connection> connection_;
  std::shared_ptr<net::Session> above_;
  ReleaseSignal channels_closed_;
  Hold channels_open_ = channels_closed_.hold();
  std::map<std::string, Hold> channels_;  ///< By transport.
};

}  // namespace shardwire::datapath
