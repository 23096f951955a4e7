#include "libfabric/rails.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/log.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::libfabric {
namespace {

constexpr std::chrono::seconds kProbeLimit{3};
/// For the other probes once one has passed, and for all once a slow owner has been heard from.
constexpr Seconds kProbeGrace{0.75};
/// Between the probes of a failed rail. It doubles each time.
constexpr std::chrono::seconds kFirstPause{1};
constexpr std::chrono::seconds kLongestPause{60};
constexpr const char* kNoAnswer = "there is no answer";

}  // namespace

Rails::~Rails() {
  rails_.clear();
  for (const auto& [nic, queue] : queues_) {
    nic->inbox()->post([queue, health = health_] { queue->leave(health); });
  }
}

void Rails::open(const std::vector<Nic*>& readers, const std::vector<std::uint32_t>& owners,
                 const transport::Handshake& handshake, const Deadline& deadline) {
  probe_again();
  if (!owners.empty() && are_open(readers, owners)) return;
  wire::OfferT offer = make_offer(readers);
  offer.first = owners.empty();
  offer.nics = owners;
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
    for (auto& [pair, rail] : probed) {
      if (Rail& known = rails_[pair]; !known.works()) known = std::move(rail);
    }
    for (const auto& service : answer.services) names_[service->probe->nic] = service->name;
    pause_ = kFirstPause;
    probe_again_at_ = Clock::now() + pause_;
  }
  are_open(readers, offered);
}

wire::OfferT Rails::make_offer(const std::vector<Nic*>& readers) {
  wire::OfferT offer;
  offer.channel = id_;
  offer.protocol = readers.front()->domain().protocol();
  std::size_t failures = 0;
  for (Nic* nic : readers) {
    wire::AddressT& address = *offer.readers.emplace_back(std::make_unique<wire::AddressT>());
    address.emulates_reads = nic->domain().emulates_reads();
    address.is_first_efa = nic->domain().is_first_efa();
    try {
      address.bytes = join(*nic);
    } catch (const Error& error) {
      if (++failures == readers.size() || !health_->healthy()) throw;
      static OnceLog once;
      once.log(nic->domain().name(), LogLevel::Warning, error.what());
    }
  }
  return offer;
}

Rails::RailMap Rails::probe(const std::vector<Nic*>& readers, const wire::AnswerT& answer,
                            const std::function<void()>& await_owner, const Deadline& deadline) {
  RailMap probed;
  const auto results = std::make_shared<Mailbox<bool>>();
  const transport::JobId id = next_job();
  const Hold until_given_up = on_release([this, id] { cancel(id); });
  const auto pairs = pair_nics(readers.size(), answer.services.size());
  for (const auto& [from, to] : pairs) {
    Nic& nic = *readers[from];
    const wire::ServiceT& service = *answer.services[to];
    Rail& rail = probed[{&nic, service.probe->nic}] = {.probe_source = *service.probe};
    try {
      nic.inbox()->call([&] {
        if (!queue_of(nic)) fail(ErrorCode::Unsupported, "it has no endpoint");
        if (service.address.empty()) fail(ErrorCode::Unsupported, "there, {}", service.failure);
        rail.peer = endpoint_of(nic).insert(service.address);
        QueuedJob job = probe_of(nic, rail, results);
        job.id = id;
        queue_of(nic)->add(std::move(job));
      });
    } catch (const Error& error) {
      rail.verdict->failure = error.what();
      rail.verdict->given = true;
      results->push(false);
    }
  }

  std::size_t pending = pairs.size();
  bool any_works = false;
  const auto collect = [&](Deadline limit) {
    for (; pending > 0; --pending) {
      const std::optional<bool> passed = results->try_pop(limit);
      if (!passed.has_value()) {
        deadline.check("connecting to " + owner_);
        return;
      }
      if (*passed && !std::exchange(any_works, true)) limit = limit.within(kProbeGrace);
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

QueuedJob Rails::probe_of(const Nic& nic, const Rail& rail,
                          const std::shared_ptr<Mailbox<bool>>& passes) const {
  QueuedJob job = nic.probe(rail.peer, rail.probe_source);
  job.channel = health_;
  job.job.done = [verdict = rail.verdict, passes](const transport::Outcome& outcome) {
    if (const auto& error = outcome.error) {
      verdict->failure = error->code() == ErrorCode::Cancelled ? kNoAnswer : error->what();
    }
    verdict->given = true;
    if (passes) passes->push(!outcome.error);
  };
  return job;
}

void Rails::probe_again() {
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = Clock::now();
  if (now < probe_again_at_) return;
  pause_ = std::min<Clock::duration>(2 * pause_, kLongestPause);
  probe_again_at_ = now + pause_;
  for (auto& [pair, rail] : rails_) {
    if (!rail.peer || rail.works()) continue;
    Nic& nic = *pair.first;
    if (!rail.verdict->given) {
      // The provider still has the last one, and a sleeping thread may have missed its answer.
      nic.inbox()->post([] {});
      continue;
    }
    rail.verdict = std::make_shared<Verdict>();
    QueuedJob job = probe_of(nic, rail, nullptr);
    job.cancel_at = now + kProbeLimit;
    nic.inbox()->post(
        [queue = queues_.at(&nic), job = std::move(job)]() mutable { queue->add(std::move(job)); });
  }
}

bool Rails::are_open(const std::vector<Nic*>& readers,
                     const std::vector<std::uint32_t>& owners) const {
  const std::lock_guard lock(mutex_);
  bool any_works = false;
  for (const auto& [from, to] : pair_nics(readers.size(), owners.size())) {
    const auto rail = rails_.find({readers[from], owners[to]});
    if (rail == rails_.end()) return false;
    any_works = any_works || rail->second.works();
  }
  if (any_works) return true;
  const Domain& domain = readers.front()->domain();
  const Verdict& verdict = *rails_.at({readers.front(), owners.front()}).verdict;
  fail(ErrorCode::Unsupported, "a read from {} by libfabric's {} on {} fails: {}; {}", owner_,
       domain.protocol(), domain.name(), verdict.given ? verdict.failure : kNoAnswer,
       domain.protocol().starts_with("efa")
           ? "EFA needs both hosts in one availability zone, and in a security group that allows "
             "all traffic to and from itself"
           : "check the routes and firewalls between the two hosts");
}

PeerHandle Rails::find(Nic& reader, std::uint32_t owner) const {
  const std::lock_guard lock(mutex_);
  const auto rail = rails_.find({&reader, owner});
  return rail != rails_.end() && rail->second.works() ? rail->second.peer : nullptr;
}

std::string Rails::names_of(const std::set<std::uint32_t>& owners) const {
  const std::lock_guard lock(mutex_);
  std::string names;
  for (const std::uint32_t owner : owners) {
    if (!names.empty()) names += '+';
    names += names_.at(owner);
  }
  return names;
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
