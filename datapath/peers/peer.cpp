#include "datapath/peers/peer.hpp"

#include <algorithm>
#include <utility>

#include "net/rpc/message.hpp"

namespace shardwire::datapath {

/// Lets go of what the owner has withdrawn: a mapping would keep its memory allocated.
class Peer::Notices final : public net::Session {
 public:
  explicit Notices(std::weak_ptr<Peer> peer) : peer_(std::move(peer)) {}

  ~Notices() override {
    const auto peer = peer_.lock();
    if (!peer) return;
    std::vector<std::shared_ptr<Link>> dropped;
    const std::lock_guard lock(peer->mutex_);
    for (auto& [transport, state] : peer->links_) {
      if (state.link) dropped.emplace_back(std::move(state.link))->channel->owner_lost();
    }
  }

  void handle(wire::Verb verb, const Bytes& body, const net::Responder& responder) override {
    if (verb == wire::Verb::Ping) {
      responder.send({});
      return;
    }
    if (verb != wire::Verb::RegionGone) refuse(verb);
    const Hold reply = on_release([responder] { responder.send({}); });
    const auto peer = peer_.lock();
    if (!peer) return;
    std::vector<Link::Entry> dropped;
    const std::lock_guard lock(peer->mutex_);
    for (const RegionId id : net::decode<wire::RegionListT>(body).regions) {
      for (auto& [transport, state] : peer->links_) {
        if (!state.link) continue;
        if (auto entry = state.link->imported.extract(id)) {
          *dropped.emplace_back(std::move(entry.mapped())).unmap_ack = reply;
        }
      }
    }
    // Unmapping a GPU's memory may wait for all of the application's work there.
    const auto on_gpu = [](const Link::Entry& entry) {
      return entry.memory && entry.memory->model().gpu_kernel;
    };
    const auto threads = peer->transports_->reactor.lock();
    if (threads && std::ranges::any_of(dropped, on_gpu)) {
      threads->post_blocking([entries = std::move(dropped)] {});
    }
  }

 private:
  std::weak_ptr<Peer> peer_;
};

Peer::Peer(std::shared_ptr<Transports> transports, PeerAddress address)
    : transports_(std::move(transports)), address_(std::move(address)) {}

std::shared_ptr<Peer> Peer::dial(const net::Network& network,
                                 std::shared_ptr<Transports> transports,
                                 const PeerAddress& address) {
  auto peer = std::make_shared<Peer>(std::move(transports), address);
  const auto place = net::HostPort::parse(address.address);
  std::string name = address.label();
  if (place.is_loopback() && address.host != net::host_identity()) {
    name += " (another host's loopback; have it reach the registry by a routable address)";
  }
  peer->control_ = net::Connection::dial(
      network, net::resolve(place), std::move(name),
      [weak = peer->weak_from_this()](const auto&) { return std::make_shared<Notices>(weak); });
  return peer;
}

void Peer::count(const Bytes& request) {
  ++transports_->control_messages;
  *transports_->control_bytes += request.size();
}

void Peer::call(wire::Verb verb, Bytes body, net::Connection::ReplyHandler handler) {
  count(body);
  control_->call(verb, std::move(body),
                 [heard = heard_, bytes = transports_->control_bytes,
                  handler = std::move(handler)](net::Reply reply) {
                   *bytes += reply.message.body.size();
                   if (!reply.error) heard->at = Clock::now();
                   handler(std::move(reply));
                 });
}

void Peer::ping() {
  if (heard_->pinging.exchange(true)) return;
  call(wire::Verb::Ping, {}, [heard = heard_](const net::Reply&) { heard->pinging = false; });
}

Bytes Peer::call(wire::Verb verb, Bytes body, const Deadline& deadline) {
  count(body);
  Bytes reply = control_->call(verb, std::move(body), deadline).body;
  *transports_->control_bytes += reply.size();
  return reply;
}

void Peer::notify(wire::Verb verb, Bytes body) {
  count(body);
  control_->notify(verb, std::move(body));
}

std::shared_ptr<Link> Peer::link(transport::Transport& transport, const Deadline& deadline) {
  std::unique_lock lock(mutex_);
  LinkState& state = links_[&transport];
  deadline.wait(
      connected_, lock, [&] { return !state.connecting; }, "connecting to " + address_.label());

  if (state.link && state.link->channel->healthy()) return state.link;
  state.connecting = true;
  auto link = std::move(state.link);
  lock.unlock();

  link.reset();
  std::optional<Error> failure;
  try {
    link = connect(transport, deadline);
  } catch (...) {
    failure = current_error();
  }

  lock.lock();
  state.connecting = false;
  connected_.notify_all();
  if (!lost()) state.link = link;
  state.refusal.reset();
  if (!failure) return link;
  if (is_transport_failure(*failure)) {
    state.refusal = {*failure, Clock::now() + checked_duration(state.refusals.next(), "a pause")};
  }
  throw Error(*failure);
}

std::shared_ptr<Link> Peer::open_link(transport::Transport& transport) {
  const std::lock_guard lock(mutex_);
  const std::shared_ptr<Link>& link = links_[&transport].link;
  return link && link->channel->healthy() ? link : nullptr;
}

std::shared_ptr<transport::RemoteMemory> Peer::imported(const Link& link, RegionId region) {
  const std::lock_guard lock(mutex_);
  const auto entry = link.imported.find(region);
  return entry != link.imported.end() ? entry->second.memory : nullptr;
}

bool Peer::has_imported(RegionId region) {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(links_, [&](const auto& entry) {
    const std::shared_ptr<Link>& link = entry.second.link;
    return link && link->imported.contains(region);
  });
}

void Peer::release_idle_imports() {
  std::vector<std::shared_ptr<Link>> links;
  std::vector<std::shared_ptr<transport::RemoteMemory>> closed;
  const std::lock_guard lock(mutex_);
  for (auto& [transport, state] : links_) {
    if (!state.link) continue;
    // The entries stay, so that a withdrawal still waits until the mappings have gone.
    for (auto& [region, entry] : links.emplace_back(state.link)->imported) {
      if (entry.memory.use_count() == 1 && entry.memory->model().gpu_kernel) {
        closed.push_back(std::move(entry.memory));
      }
    }
  }
}

std::optional<Peer::Refusal> Peer::recent_refusal(transport::Transport& transport) {
  const std::lock_guard lock(mutex_);
  const std::optional<Refusal>& refusal = links_[&transport].refusal;
  return refusal && Clock::now() < refusal->retry_at ? refusal : std::nullopt;
}

std::shared_ptr<Link> Peer::connect(transport::Transport& transport, const Deadline& deadline) {
  const auto handshake = [&](const Bytes& offer) {
    const wire::OpenChannelT request{.transport = std::string(transport.name()), .offer = offer};
    const Bytes reply = call(wire::Verb::OpenChannel, net::encode(request), deadline);
    return net::decode<wire::ChannelOpenedT>(reply).answer;
  };
  // It must not keep the peer, whose end may be the transport's, and so that of the calling thread.
  const auto late_handshake = [weak = std::weak_ptr(control_),
                               name = std::string(transport.name())](const Bytes& offer,
                                                                     const Deadline& limit) {
    const auto control = weak.lock();
    if (!control) fail(ErrorCode::PeerLost, "the connection has ended");
    const Bytes request = net::encode(wire::OpenChannelT{.transport = name, .offer = offer});
    const Bytes reply = control->call(wire::Verb::OpenChannel, request, limit).body;
    return net::decode<wire::ChannelOpenedT>(reply).answer;
  };
  const auto channel =
      transport.connect({address_.address, address_.label(), late_handshake}, handshake, deadline);
  channel->when_broken([weak = std::weak_ptr(control_), name = std::string(transport.name())] {
    if (const auto control = weak.lock()) {
      control->notify(wire::Verb::OpenChannel, net::encode(wire::OpenChannelT{.transport = name}));
    }
  });
  return std::make_shared<Link>(Link{transports_, &transport, channel});
}

std::vector<Import> Peer::import(Link& link, std::span<const RegionId> regions,
                                 const Deadline& deadline) {
  std::vector<Import> imports(regions.size());
  std::vector<std::size_t> unknown;
  std::vector<Hold> unmap_acks(regions.size());
  std::unique_lock lock(mutex_);
  for (std::size_t i = 0; i < regions.size(); ++i) {
    const Link::Entry& entry = link.imported[regions[i]];
    imports[i].memory = entry.memory;
    imports[i].device = entry.device;
    if (entry.memory) continue;
    unknown.push_back(i);
    unmap_acks[i] = entry.unmap_ack;
  }
  if (unknown.empty()) return imports;
  lock.unlock();

  const auto failure = attempt([&] { import_new(link, regions, unknown, imports, deadline); });

  // An entry that has gone meanwhile was withdrawn, and must not be cached.
  lock.lock();
  for (const std::size_t i : unknown) {
    if (imports[i].memory) imports[i].memory->attach(unmap_acks[i]);
    const auto entry = link.imported.find(regions[i]);
    if (entry == link.imported.end() || entry->second.memory) continue;
    entry->second.memory = imports[i].memory;
    entry->second.device = imports[i].device;
    if (!entry->second.memory) link.imported.erase(entry);
  }
  if (failure) std::rethrow_exception(failure);
  return imports;
}

void Peer::import_new(Link& link, std::span<const RegionId> regions,
                      const std::vector<std::size_t>& unknown, std::vector<Import>& imports,
                      const Deadline& deadline) {
  wire::RegionListT request{.transport = std::string(link.transport->name())};
  for (const std::size_t i : unknown) request.regions.push_back(regions[i]);
  auto reply =
      net::decode<wire::DescriptionsT>(call(wire::Verb::Describe, net::encode(request), deadline));
  if (reply.regions.size() != unknown.size()) {
    invalid("{} described the wrong number of regions", address_.label());
  }
  std::vector<transport::RegionDescription> served;
  for (std::size_t k = 0; k < unknown.size(); ++k) {
    wire::DescriptionT& description = *reply.regions[k];
    imports[unknown[k]].device = Device::cuda(description.gpu);
    if (description.refusal) {
      imports[unknown[k]].refusal =
          in_context(address_.label(), net::from_wire(*description.refusal));
    } else if (description.staged) {
      imports[unknown[k]].memory = std::make_shared<transport::RemoteMemory>(
          regions[unknown[k]], description.size, transport::kStagedGpuLink);
    } else {
      served.push_back({regions[unknown[k]], description.size, std::move(description.details)});
    }
  }
  const auto memories = link.channel->import(served, deadline);
  auto memory = memories.begin();
  for (const std::size_t i : unknown) {
    if (!imports[i].refusal && !imports[i].memory) imports[i].memory = *memory++;
  }
}

}  // namespace shardwire::datapath
