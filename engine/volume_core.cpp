#include "engine/volume_core.hpp"

namespace shardwire::engine {
namespace {

/// Answers one peer's requests about publications.
class ReaderSession final : public net::Session {
 public:
  explicit ReaderSession(VolumeCore& volume) : leases_(volume.leases), keys_(volume.keys) {}
  ~ReaderSession() override { leases_->forget(this); }

  void handle(wire::Verb verb, const Bytes& body, const net::Responder& responder) override {
    switch (verb) {
      case wire::Verb::LeaseKeys:
        leases_->lease_keys(this, net::decode<wire::LeaseKeysT>(body), responder);
        break;
      case wire::Verb::LeaseShare:
        leases_->lease_share(this, net::decode<wire::LeaseShareT>(body), responder);
        break;
      case wire::Verb::Release:
        leases_->release(this, net::decode<wire::ReleaseT>(body).leases);
        break;
      case wire::Verb::Withdraw: {
        const auto request = net::decode<wire::WithdrawT>(body);
        const LeaseTable::Hold reply(nullptr, [responder](void*) { responder.send({}); });
        keys_.withdraw(request.publications, request.superseded, reply);
        break;
      }
      default:
        refuse(verb);
    }
  }

 private:
  std::shared_ptr<LeaseTable> leases_;
  KeyStore& keys_;
};

}  // namespace

VolumeCore::VolumeCore(const std::string& registry, const VolumeOptions& options)
    : endpoint(options.transport),
      directory(registry::open_directory(registry, endpoint.network())),
      listen_address(endpoint.will_listen(options.listen.empty()
                                              ? net::HostPort{directory->local_host()}
                                              : net::HostPort::parse(options.listen))),
      leases(std::make_shared<LeaseTable>(endpoint)),
      keys(endpoint, *directory, *leases, checked_duration(options.patience, "patience")) {
  endpoint.listen(listen_address,
                  [this](const auto&) { return std::make_shared<ReaderSession>(*this); });
}

VolumeCore::~VolumeCore() {
  close();
}

void VolumeCore::close() {
  if (gate.in_forked_child()) return;
  gate.close();
  std::call_once(closed_, [this] {
    directory->close();
    endpoint.close();
    leases->close();
    keys.clear();
  });
}

}  // namespace shardwire::engine
