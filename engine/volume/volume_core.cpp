#include "engine/volume/volume_core.hpp"

#include "registry/serving_host.hpp"

namespace shardwire::engine {
namespace {

/// Answers one peer's requests about publications.
class ReaderSession final : public net::Session {
 public:
  ReaderSession(VolumeCore& volume, const std::shared_ptr<net::Connection>& connection)
      : id_(volume.data_path.address().id), leases_(volume.leases), keys_(volume.keys) {
    leases_->meet(this, connection);
  }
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
      case wire::Verb::Confirm:
        leases_->confirm(this, net::decode<wire::ConfirmT>(body), responder);
        break;
      case wire::Verb::Fingerprint:
        leases_->fingerprint(net::decode<wire::FingerprintRequestT>(body), responder);
        break;
      case wire::Verb::Places:
        responder.send(
            {net::encode(leases_->places(net::decode<wire::PlacesRequestT>(body).manifest))});
        break;
      case wire::Verb::BeginRead:
        leases_->begin_read(this, net::decode<wire::ReleaseT>(body).leases);
        break;
      case wire::Verb::Release:
        leases_->release(this, net::decode<wire::ReleaseT>(body).leases);
        break;
      case wire::Verb::Withdraw: {
        const auto request = net::decode<wire::WithdrawT>(body);
        if (!is_meant(request.volume, responder)) break;
        if (!request.key.empty()) keys_.withdraw_key(request.key, request.deleted_at);
        const Hold reply = on_release([responder] { responder.send({}); });
        keys_.withdraw(request.publications, request.superseded, reply);
        break;
      }
      default:
        refuse(verb);
    }
  }

 private:
  /// Turns away a reader that is looking for a volume which had this address before.
  [[nodiscard]] bool is_meant(VolumeId volume, const net::Responder& responder) const {
    if (volume == VolumeId::None || volume == id_) return true;
    responder.send({net::encode(wire::LeaseStateT{.wrong_volume = true})});
    return false;
  }

  VolumeId id_;
  std::shared_ptr<LeaseTable> leases_;
  KeyStore& keys_;
};

}  // namespace

VolumeCore::VolumeCore(const std::string& registry, const VolumeOptions& options)
    : data_path(options.transport),
      directory(registry::open_directory(registry, data_path.network())),
      listen_address(data_path.will_listen(options.listen.empty()
                                               ? net::HostPort{registry::serving_host(*directory)}
                                               : net::HostPort::parse(options.listen))),
      leases(std::make_shared<LeaseTable>(data_path)),
      keys(data_path, *directory, *leases, checked_duration(options.patience, "patience")) {
  data_path.listen(listen_address, [this](const auto& connection) {
    return std::make_shared<ReaderSession>(*this, connection);
  });
}

VolumeCore::~VolumeCore() {
  close();
}

MetricList VolumeCore::read_out() const {
  MetricList list;
  data_path.read_out(list);
  leases->read_out(list);
  directory->read_out(list);
  list.histogram("reader_wait_seconds", "How long a version's readers held up its overwriting.",
                 reader_wait);
  return list;
}

void VolumeCore::close() {
  calls.close([this] {
    directory->close();
    data_path.close();
    leases->close();
    keys.clear();
    // Last, so that none waits for its readers.
    shares.close();
  });
}

}  // namespace shardwire::engine
