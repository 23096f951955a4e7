#include "libfabric/accept.hpp"

#include <set>
#include <vector>

#include "core/fail.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::libfabric {
namespace {

/// The provider decides for each pair whether to emulate. An owner that expects one-sided reads
/// frees memory once its key is gone, while an emulated read would still be sending from it.
void refuse_emulation(const Domain& own, const wire::AddressT& reader) {
  if (own.emulates_reads()) return;
  if (reader.emulates_reads) {
    fail(ErrorCode::Unsupported,
         "the reader's libfabric emulates reads, which {} cannot serve safely; give both ends the "
         "same release of libfabric and the same FI_EFA_USE_DEVICE_RDMA",
         own.name());
  }
  if (reader.is_first_efa != own.is_first_efa()) {
    fail(ErrorCode::Unsupported,
         "{} and the reader's EFA device are of generations that have no RDMA reads between them; "
         "use one type of instance, or set FI_EFA_USE_DEVICE_RDMA=0 at both ends",
         own.name());
  }
}

}  // namespace

/// What one channel holds at the owner. Once it is destroyed, no emulated read of it goes on.
class Acceptor::Reader : Immovable {
 public:
  ~Reader() {
    for (auto& entry : services_) {
      attempt([&] {
        entry.first->inbox()->call([&] {
          entry.second = {};
          entry.first->drop_unused();
        });
      });
    }
  }

  /// Returns the address of the endpoint that serves it.
  Bytes admit(Nic& nic, const Bytes& address) {
    const std::lock_guard lock(mutex_);
    Service& service = services_[&nic];
    nic.inbox()->call([&] {
      if (!service.endpoint) service.endpoint = nic.serving_endpoint();
      service.peers.insert(service.endpoint->insert(address));
    });
    return service.endpoint->address();
  }

 private:
  struct Service {
    std::shared_ptr<Endpoint> endpoint;
    std::set<PeerHandle> peers;
  };

  std::mutex mutex_;
  std::map<Nic*, Service> services_;
};

transport::Accepted Acceptor::accept(const wire::OfferT& offer) {
  if (offer.readers.empty() || offer.readers.size() > kMostNics || offer.nics.size() > kMostNics) {
    invalid("an offer of libfabric rails is damaged");
  }
  std::vector<Nic*> nics = nics_->serving({});
  if (const std::string& own = nics.front()->domain().protocol(); own != offer.protocol) {
    fail(ErrorCode::Unsupported,
         "its libfabric uses {}, unlike the reader's; give both ends the same release of libfabric "
         "and the same FI_PROVIDER",
         own);
  }
  if (!offer.first) {
    nics.clear();
    for (const std::uint32_t number : offer.nics) nics.push_back(&nics_->numbered(number));
  }
  const auto pairs = pair_nics(offer.readers.size(), nics.size());
  for (const auto& [from, to] : pairs) refuse_emulation(nics[to]->domain(), *offer.readers[from]);

  const std::shared_ptr<Reader> reader = reader_of(offer);
  wire::AnswerT answer;
  for (const Nic* nic : nics) {
    answer.services.push_back(std::make_unique<wire::ServiceT>());
    answer.services.back()->probe = std::make_unique<wire::KeyT>(nic->probe_source());
    answer.services.back()->name = nic->domain().name();
  }
  bool any_admitted = false;
  std::exception_ptr failure;
  for (const auto& [from, to] : pairs) {
    if (offer.readers[from]->bytes.empty()) continue;
    try {
      answer.services[to]->address = reader->admit(*nics[to], offer.readers[from]->bytes);
      any_admitted = true;
    } catch (const Error& error) {
      answer.services[to]->failure = error.what();
      failure = std::current_exception();
    }
  }
  if (failure && !any_admitted) std::rethrow_exception(failure);
  return {net::encode(answer), reader};
}

std::shared_ptr<Acceptor::Reader> Acceptor::reader_of(const wire::OfferT& offer) {
  const std::lock_guard lock(mutex_);
  if (offer.first) {
    std::erase_if(readers_, [](const auto& entry) { return entry.second.expired(); });
    auto reader = std::make_shared<Reader>();
    readers_[offer.channel] = reader;
    return reader;
  }
  const auto known = readers_.find(offer.channel);
  auto reader = known != readers_.end() ? known->second.lock() : nullptr;
  if (!reader) fail(ErrorCode::PeerLost, "the libfabric channel has ended");
  return reader;
}

}  // namespace shardwire::libfabric
