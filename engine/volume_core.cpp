#include "engine/volume_core.hpp"

#include "registry/serving_host.hpp"

namespace shardwire::engine {
namespace {

/// Answers one peer's requests about publications.
class ReaderSession final : public net::Session {
 public:
  explicit ReaderSession(VolumeCore& volume)
      : id_(volume.endpoint.address().id), leases_(volume.leases), keys_(volume.keys) {}
  ~ReaderSession() override { leases_->forget(this); }

  void handle(wire::Verb verb, const Bytes& body, const net::Responder& responder) override {
    switch (verb) {
      case wire::Verb::LeaseKeys: {
        const auto request = net::decode<wire::LeaseKeysT>(body);
        if (is_meant(request.volume, responder)) leases_->lease_keys(this, request, responder);
        break;
      }
      case wire::Verb::LeaseShare: {
        const auto request = net::decode<wire::LeaseShareT>(body);
        if (is_meant(request.volume, responder)) leases_->lease_share(this, request, responder);
        break;
      }
      case wire::Verb::Digest:
        leases_->digest(this, net::decode<wire::DigestRequestT>(body), responder);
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
  /// Turns away a reader that is looking for a volume which had this address before.
  [[nodiscard]] bool is_meant(std::uint64_t volume, const net::Responder& responder) const {
    if (volume == 0 || volume == id_) return true;
    responder.send({net::encode(wire::LeaseStateT{.stranger = true})});
    return false;
  }

  std::uint64_t id_;
  std::shared_ptr<LeaseTable> leases_;
  KeyStore& keys_;
};

}  // namespace

VolumeCore::VolumeCore(const std::string& registry, const VolumeOptions& options)
    : endpoint(options.transport),
      directory(registry::open_directory(registry, endpoint.network())),
      listen_address(endpoint.will_listen(options.listen.empty()
                                              ? net::HostPort{registry::serving_host(*directory)}
                                              : net::HostPort::parse(options.listen))),
      leases(std::make_shared<LeaseTable>(endpoint)),
      keys(endpoint, *directory, *leases, checked_duration(options.patience, "patience")) {
  endpoint.listen(listen_address,
                  [this](const auto&) { return std::make_shared<ReaderSession>(*this); });
}

VolumeCore::~VolumeCore() {
  close();
}

MetricList VolumeCore::read_out() const {
  MetricList list;
  endpoint.read_out(list);
  leases->read_out(list);
  directory->read_out(list);
  list.histogram("reader_wait_seconds", "How long a version's readers held up its overwriting.",
                 reader_wait);
  return list;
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
