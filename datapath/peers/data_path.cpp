#include "datapath/peers/data_path.hpp"

#include <algorithm>
#include <utility>

#include "core/concurrency/thread.hpp"
#include "core/random.hpp"
#include "datapath/peers/owner_session.hpp"
#include "gpu/copy.hpp"
#include "gpu/devices.hpp"
#include "net/auth/token.hpp"
#include "net/listening.hpp"

namespace shardwire::datapath {
namespace {

/// Eight threads fill a socket's memory bandwidth; two keep control messages moving during a copy.
unsigned reactor_threads() {
  return std::clamp(usable_processors(), 2U, 8U);
}

}  // namespace

DataPath::DataPath(const TransportOptions& options)
    : network_{std::make_shared<net::Reactor>(reactor_threads()),
               net::resolve_token(options.token)},
      transports_(std::make_shared<Transports>(options, network_)),
      address_{.id = VolumeId{random_id()}, .host = net::host_identity()},
      gpu_regions_(transports_),
      scratch_(transports_, Access::Destination, 16 * kKiB),
      staging_(transports_, Access::Destination, options.staging_bytes),
      packer_(std::make_shared<Packer>(transports_, network_.reactor, options.staging_bytes)) {}

DataPath::~DataPath() {
  close();
}

net::HostPort DataPath::will_listen(const net::HostPort& address) {
  std::call_once(placed_, [&] {
    const std::string host = net::reachable(net::resolve_for_listening(address).numeric()).host;
    for (const auto& transport : transports_->preferred_first) transport->serve_on(host);
  });
  return address;
}

void DataPath::listen(const net::HostPort& address, net::SessionFactory above) {
  will_listen(address);
  listener_ = net::Listener::start(
      network_, address,
      [transports = transports_, packer = packer_, above = std::move(above)](const auto& peer) {
        return std::make_shared<OwnerSession>(transports, packer, peer,
                                              above ? above(peer) : nullptr);
      });
  address_.address = net::reachable(listener_->address().numeric()).text();
}

std::shared_ptr<Region> DataPath::register_memory(std::byte* data, std::int64_t size, Access access,
                                                  std::shared_ptr<RemapWatch> watch) {
  return std::make_shared<Region>(transports_, transport::Memory{data, size}, access, nullptr,
                                  std::move(watch));
}

void DataPath::offer_changes(const std::shared_ptr<const Changes>& changes) {
  packer_->changes().offer(changes);
}

std::shared_ptr<Peer> DataPath::peer(const PeerAddress& address) {
  const std::lock_guard lock(mutex_);
  if (closed_) fail(ErrorCode::Cancelled, "the endpoint was closed");
  const auto known = peers_.find(address.id);
  if (known != peers_.end() && !known->second->lost()) return known->second;
  std::erase_if(peers_, [](const auto& entry) { return entry.second->lost(); });
  auto peer = Peer::dial(network_, transports_, address);
  peers_.insert_or_assign(address.id, peer);
  return peer;
}

Arena& DataPath::volume_memory(Device device) {
  const std::lock_guard lock(mutex_);
  const std::int64_t smallest_slab = device.is_gpu() ? kGpuPageBytes : kMiB;
  return volume_memory_.try_emplace(device, transports_, Access::Published, smallest_slab, device)
      .first->second;
}

void DataPath::release_idle_memory() {
  std::vector<std::shared_ptr<Peer>> peers;
  std::vector<Arena*> arenas;
  std::unique_lock lock(mutex_);
  peers.reserve(peers_.size());
  arenas.reserve(volume_memory_.size());
  for (const auto& [id, peer] : peers_) peers.push_back(peer);
  for (auto& [device, arena] : volume_memory_) arenas.push_back(&arena);
  lock.unlock();
  for (const auto& peer : peers) peer->release_idle_imports();
  for (Arena* arena : arenas) arena->release_idle();
  staging_.release_idle();
  packer_->release_idle();
  gpu::release_idle_tables();
}

void DataPath::read_out(MetricList& list) const {
  const std::lock_guard lock(mutex_);
  std::int64_t volume_bytes = 0;
  for (const auto& [device, arena] : volume_memory_) volume_bytes += arena.reserved_bytes();
  list.counter("connections_accepted", "Connections that peers have made.",
               listener_ ? listener_->accepted() : 0);
  list.counter("control_messages", "Control messages sent to peers.",
               transports_->control_messages);
  list.counter("control_bytes", "Bytes of those messages, and of their replies.",
               *transports_->control_bytes);
  list.gauge("copy_lists", "Lists of what to pack that it keeps for readers.",
             packer_->kept_lists());
  list.gauge("peers", "Peers that it has dialled and not lost.",
             std::ranges::count_if(peers_, [](const auto& e) { return !e.second->lost(); }));
  list.gauge("regions_published", "Memory regions that peers may read.",
             transports_->published->size());
  list.counter("regions_registered", "Memory regions that were registered.",
               transports_->regions_registered);
  list.gauge("staging_bytes", "Memory reserved for staging.",
             staging_.reserved_bytes() + packer_->reserved_bytes());
  list.gauge("volume_memory_bytes", "Memory reserved for copies and `empty` tensors.",
             volume_bytes);
}

void DataPath::close() {
  transports_->published->recall_loans();
  std::unique_lock lock(mutex_);
  closed_ = true;
  const auto peers = std::exchange(peers_, {});
  lock.unlock();
  if (listener_) listener_->close();
  for (const auto& [id, peer] : peers) peer->close();
  network_.reactor->stop();
  staging_.release_idle();
  packer_->release_idle();
}

}  // namespace shardwire::datapath
