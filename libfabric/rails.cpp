#include "libfabric/rails.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::libfabric {
namespace {

constexpr Seconds kProbeLimit{3};
/// For the other probes once one has passed, and for all once a slow owner has been heard from.
constexpr Seconds kProbeGrace{0.75};

}  // namespace

Rails::~Rails() {
  rails_.clear();
  for (const auto& [nic, queue] : queues_) {
    nic->inbox()->post([queue, health = health_] { queue->leave(health); });
  }
}

void Rails::open(const std::vector<Nic*>& readers, const std::vector<std::uint32_t>& owners,
                 const transport::Handshake& handshake, const Deadline& deadline) {
  if (!owners.empty() && are_open(readers, owners)) return;
  wire::OfferT offer;
  offer.channel = id_;
  offer.first = owners.empty();
  offer.protocol = readers.front()->domain().protocol();
  offer.nics = owners;
  for (Nic* nic : readers) {
    offer.readers.push_back(std::make_unique<wire::AddressT>(wire::AddressT{.bytes = join(*nic)}));
  }
  const auto answer = net::decode<wire::AnswerT>(handshake(net::encode(offer)));
  std::vector<std::uint32_t> offered;
  for (const auto& service : answer.services) {
    if (service->probe) offered.push_back(service->probe->nic);
  }
  if (offered.empty() || offered.size() > kMostNics || offered.size() != answer.services.size() ||
      (!offer.first && offered != owners)) {
    invalid("{} has sent a damaged answer for libfabric", owner_);
  }

  const auto await_owner = [&] {
    offer.first = false;
    offer.nics = {};
    handshake(net::encode(offer));
  };
  RailMap probed = probe(readers, answer, await_owner, deadline);
  {
    const std::lock_guard lock(mutex_);
    rails_.merge(probed);
  }
  are_open(readers, offered);
}

Rails::RailMap Rails::probe(const std::vector<Nic*>& readers, const wire::AnswerT& answer,
                            const std::function<void()>& await_owner, const Deadline& deadline) {
  RailMap probed;
  const auto results = std::make_shared<Mailbox<std::pair<Pair, Rail>>>();
  const transport::JobId id = next_job();
  const Hold until_given_up = on_release([this, id] { cancel(id); });
  const auto pairs = pair_nics(readers.size(), answer.services.size());
  for (const auto& [from, to] : pairs) {
    Nic& nic = *readers[from];
    const wire::ServiceT& service = *answer.services[to];
    const Pair pair(&nic, service.probe->nic);
    probed[pair].failure = "there is no answer";
    nic.inbox()->call([&] {
      const PeerHandle peer = endpoint_of(nic).insert(service.address);
      QueuedJob job = nic.probe(peer, *service.probe);
      job.channel = health_;
      job.id = id;
      job.job.done = [results, pair, peer](const transport::Outcome& outcome) {
        results->push({pair, outcome.error ? Rail{nullptr, outcome.error->what()} : Rail{peer}});
      };
      queue_of(nic)->add(std::move(job));
    });
  }

  std::size_t pending = pairs.size();
  bool any_works = false;
  const auto collect = [&](Deadline limit) {
    for (; pending > 0; --pending) {
      auto result = results->try_pop(limit);
      if (!result) return deadline.check("connecting to " + owner_);
      if (result->second.peer && !std::exchange(any_works, true)) limit = limit.within(kProbeGrace);
      probed[result->first] = std::move(result->second);
    }
  };
  collect(deadline.within(kProbeLimit));
  if (!any_works) {
    // An owner that is dead or frozen says nothing of the rails.
    await_owner();
    collect(deadline.within(kProbeGrace));
  }
  if (!health_->healthy()) throw Error(*health_->outcome().error);
  return probed;
}

bool Rails::are_open(const std::vector<Nic*>& readers,
                     const std::vector<std::uint32_t>& owners) const {
  const std::lock_guard lock(mutex_);
  bool any_works = false;
  for (const auto& [from, to] : pair_nics(readers.size(), owners.size())) {
    const auto rail = rails_.find({readers[from], owners[to]});
    if (rail == rails_.end()) return false;
    any_works = any_works || rail->second.peer;
  }
  if (any_works) return true;
  const Domain& domain = readers.front()->domain();
  fail(ErrorCode::Unsupported, "a read from {} by libfabric's {} on {} fails: {}; {}", owner_,
       domain.protocol(), domain.name(), rails_.at({readers.front(), owners.front()}).failure,
       domain.protocol().starts_with("efa")
           ? "EFA needs both hosts in one availability zone, and in a security group that allows "
             "all traffic to and from itself"
           : "check the routes and firewalls between the two hosts");
}

PeerHandle Rails::find(const Nic& reader, std::uint32_t owner) const {
  const std::lock_guard lock(mutex_);
  const auto rail = rails_.find({&reader, owner});
  return rail != rails_.end() ? rail->second.peer : nullptr;
}

void Rails::start(Nic& nic, QueuedJob job) {
  job.channel = health_;
  // Once the job has ended, another thread may destroy the channel and the NIC.
  const std::shared_ptr<Inbox> inbox = nic.inbox();
  inbox->post(
      [queue = queue_of(nic), job = std::move(job)]() mutable { queue->add(std::move(job)); });
}

void Rails::cancel(transport::JobId job) {
  const std::lock_guard lock(mutex_);
  for (const auto& [nic, queue] : queues_) {
    nic->inbox()->post([queue, health = health_, job] { queue->cancel(health.get(), job); });
  }
}

Bytes Rails::join(Nic& nic) {
  Bytes address;
  nic.inbox()->call([&] {
    if (!queue_of(nic)) {
      auto queue = nic.read_queue();
      queue->join(health_);
      const std::lock_guard lock(mutex_);
      queues_.emplace(&nic, std::move(queue));
    }
    address = endpoint_of(nic).address();
  });
  return address;
}

Endpoint& Rails::endpoint_of(Nic& nic) const {
  Endpoint* endpoint = queue_of(nic)->endpoint();
  if (endpoint == nullptr) throw Error(*health_->outcome().error);
  return *endpoint;
}

std::shared_ptr<ReadQueue> Rails::queue_of(Nic& nic) const {
  const std::lock_guard lock(mutex_);
  const auto queue = queues_.find(&nic);
  return queue != queues_.end() ? queue->second : nullptr;
}

}  // namespace shardwire::libfabric
