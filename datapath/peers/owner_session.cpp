#include "datapath/peers/owner_session.hpp"

#include <utility>

#include "net/rpc/message.hpp"
#include "transport/tcp.hpp"

namespace shardwire::datapath {

OwnerSession::OwnerSession(std::shared_ptr<Transports> transports, std::shared_ptr<Packer> packer,
                           const std::shared_ptr<net::Connection>& connection,
                           std::shared_ptr<net::Session> above)
    : transports_(std::move(transports)),
      packer_(std::move(packer)),
      connection_(connection),
      above_(std::move(above)) {}

OwnerSession::~OwnerSession() {
  packer_->forget(this);
}

void OwnerSession::handle(wire::Verb verb, const Bytes& body, const net::Responder& responder) {
  const transport::RegionTable& published = *transports_->published;
  switch (verb) {
    case wire::Verb::Ping:
      responder.send({});
      break;
    case wire::Verb::OpenChannel:
      responder.send({open_channel(body)});
      break;
    case wire::Verb::Describe:
      responder.send({describe(body)});
      break;
    case wire::Verb::ReadCopies:
      static_cast<void>(transports_->find("tcp"));
      responder.send({.payload = transport::serve_copies(body, published)});
      break;
    case wire::Verb::Pack:
      packer_->request(this, net::decode<wire::CopyListT>(body), responder);
      break;
    case wire::Verb::ForgetLists:
      packer_->forget_lists(this, net::decode<wire::CopyListT>(body).batch);
      break;
    case wire::Verb::ReleaseSlot:
      packer_->release(this, net::decode<wire::SlotT>(body).generation);
      break;
    default:
      if (!above_) refuse(verb);
      above_->handle(verb, body, responder);
  }
}

Bytes OwnerSession::open_channel(const Bytes& body) {
  const auto request = net::decode<wire::OpenChannelT>(body);
  transport::Accepted accepted = transports_->find(request.transport).accept(request.offer);
  channels_[request.transport] = std::move(accepted.state);
  return net::encode(wire::ChannelOpenedT{.answer = std::move(accepted.answer)});
}

Bytes OwnerSession::describe(const Bytes& body) {
  const auto request = net::decode<wire::RegionListT>(body);
  const std::string_view transport = transports_->find(request.transport).name();
  const auto connection = connection_.lock();
  wire::DescriptionsT reply;
  for (const RegionId id : request.regions) {
    const auto region = transports_->published->find(id);
    const auto& description = region->descriptions().find(transport)->second;
    region->add_importer(connection, description.lent, channels_closed_);
    auto& entry = *reply.regions.emplace_back(std::make_unique<wire::DescriptionT>());
    entry.size = region->memory().size;
    entry.details = description.details;
    entry.staged = description.staged;
    entry.gpu = region->memory().device.cuda_index;
    if (description.refusal) {
      entry.refusal = std::make_unique<wire::FailureT>(net::to_wire(*description.refusal));
    }
  }
  return net::encode(reply);
}

}  // namespace shardwire::datapath
