#include "libfabric/channel.hpp"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "core/fail.hpp"
#include "libfabric/memory.hpp"
#include "libfabric/rails.hpp"
#include "net/rpc/message.hpp"

namespace shardwire::libfabric {
namespace {

/// For rails that a job turns out to need, although no plan has asked for them.
constexpr Seconds kLateOpenLimit{5};
/// After that many turns, `pair_nics` has come round for any two lists.
constexpr std::size_t kTurns = 12;
static_assert(kMostNics == 4);

class FabricChannel;

class PeerMemory final : public transport::RemoteMemory {
 public:
  PeerMemory(FabricChannel& channel, const transport::RegionDescription& region)
      : RemoteMemory(region.id, region.size, transport::kLibfabricLink), channel_(&channel) {
    for (const auto& key : net::decode<wire::RegionT>(region.details).keys) {
      keys_.push_back(*key);
      nics_.push_back(key->nic);
    }
    if (keys_.empty() || keys_.size() > kMostNics) invalid("a region's libfabric keys are damaged");
  }

  [[nodiscard]] const std::vector<std::uint32_t>& nics() const { return nics_; }
  [[nodiscard]] const wire::KeyT& key(std::size_t turn) const { return keys_[turn % keys_.size()]; }
  const transport::LinkModel& model_into(Device device, const Deadline& deadline) override;

 private:
  FabricChannel* channel_;
  std::vector<wire::KeyT> keys_;
  std::vector<std::uint32_t> nics_;
};

class FabricChannel final : public transport::Channel {
 public:
  FabricChannel(Nics& nics, const transport::Remote& remote)
      : nics_(&nics),
        remote_(remote),
        host_nics_(nics.reading({}, remote.address)),
        health_(std::make_shared<ChannelHealth>(remote.label)),
        rails_(health_, remote.label) {}

  void connect(const transport::Handshake& handshake, const Deadline& deadline) {
    rails_.open(host_nics_, {}, handshake, deadline);
  }

  void open_rails(const PeerMemory& source, Device destination, const Deadline& deadline) {
    open_rails(source, nics_for(destination), deadline);
  }

  std::vector<std::shared_ptr<transport::RemoteMemory>> import(
      std::span<const transport::RegionDescription> regions, const Deadline& deadline) override {
    std::vector<std::shared_ptr<transport::RemoteMemory>> imported;
    imported.reserve(regions.size());
    for (const transport::RegionDescription& region : regions) {
      auto memory = std::make_shared<PeerMemory>(*this, region);
      open_rails(*memory, host_nics_, deadline);
      imported.push_back(std::move(memory));
    }
    return imported;
  }

  transport::JobId read(transport::Job job) override {
    QueuedJob queued{.id = rails_.next_job(), .job = std::move(job)};
    const transport::JobId id = queued.id;
    Nic* nic = nullptr;
    std::optional<Error> failure;
    try {
      nic = healthy() ? &route(queued) : nullptr;
    } catch (const Error& error) {
      if (error.code() == ErrorCode::Timeout) health_->fail(error.what(), false);
      failure = error;
    }
    if (nic != nullptr) {
      rails_.probe_again();
      rails_.start(*nic, std::move(queued));
    } else {
      queued.job.done(healthy() ? transport::Outcome{failure} : health_->outcome());
    }
    return id;
  }

  void cancel(transport::JobId job) override { rails_.cancel(job); }
  [[nodiscard]] bool healthy() const override { return health_->healthy(); }
  void when_broken(const std::function<void()>& hang_up) override { health_->when_broken(hang_up); }
  void owner_lost() override { health_->lose_owner(); }

 private:
  [[nodiscard]] std::vector<Nic*> nics_for(Device destination) const {
    return destination.is_gpu() ? nics_->reading(destination, remote_.address) : host_nics_;
  }

  /// Those that can write to all of the job's destinations.
  [[nodiscard]] std::vector<Nic*> nics_for(const std::vector<transport::Segment>& segments) const {
    std::vector<Nic*> nics =
        nics_for(segments.empty() ? Device{} : segments[0].destination->memory().device);
    if (nics_->provider() == Provider::Tcp) return nics;
    for (const transport::Segment& segment : segments) {
      const auto& memory = *static_cast<const LocalMemory*>(segment.destination);
      std::erase_if(nics, [&](const Nic* nic) { return !memory.is_registered_with(*nic); });
    }
    return nics;
  }

  void open_rails(const PeerMemory& source, const std::vector<Nic*>& nics,
                  const Deadline& deadline) {
    // On a broken channel the first job fails, which makes the caller connect anew.
    if (!healthy()) return;
    rails_.open(
        nics, source.nics(),
        [&](const Bytes& offer) { return remote_.late_handshake(offer, deadline); }, deadline);
  }

  /// Fills in the job's targets, and returns the NIC that they are for.
  Nic& route(QueuedJob& queued) {
    const std::vector<transport::Segment>& segments = queued.job.segments;
    if (queued.job.write) invalid("the regions of {} are read-only", remote_.label);
    const std::vector<Nic*> nics = nics_for(segments);
    if (nics.empty()) fail(ErrorCode::Unsupported, "no one NIC reaches all of the destinations");
    if (Nic* nic = try_route(queued, nics)) return *nic;
    const Deadline deadline(kLateOpenLimit);
    for (const transport::Segment& segment : segments) {
      open_rails(*static_cast<const PeerMemory*>(segment.source), nics, deadline);
    }
    if (Nic* nic = try_route(queued, nics)) return *nic;
    fail(ErrorCode::Unsupported, "no one NIC reaches all of this memory of {}", remote_.label);
  }

  /// Jobs take the working rails in turn.
  Nic* try_route(QueuedJob& queued, const std::vector<Nic*>& nics) {
    // Other threads take turns meanwhile, and this job must still meet every rail.
    const std::size_t first = next_turn_++;
    for (std::size_t turn = first; turn < first + kTurns; ++turn) {
      std::set<std::uint32_t> owners;
      Nic& nic = *nics[turn % nics.size()];
      queued.targets.clear();
      for (const transport::Segment& segment : queued.job.segments) {
        const wire::KeyT& key = static_cast<const PeerMemory*>(segment.source)->key(turn);
        PeerHandle peer = rails_.find(nic, key.nic);
        if (!peer) break;
        owners.insert(key.nic);
        queued.targets.push_back(
            {std::move(peer), key.key, key.address,
             static_cast<const LocalMemory*>(segment.destination)->descriptor(nic)});
      }
      if (queued.targets.size() != queued.job.segments.size()) continue;
      // Or the rail after a failed one would get the turns of both.
      next_turn_ += turn - first;
      if (nics_->provider() != Provider::Tcp) {
        queued.nic = nic.domain().name();
        queued.peer_nic = rails_.names_of(owners);
      }
      return &nic;
    }
    return nullptr;
  }

  Nics* nics_;
  transport::Remote remote_;
  std::vector<Nic*> host_nics_;
  std::shared_ptr<ChannelHealth> health_;
  Rails rails_;
  std::atomic<std::size_t> next_turn_ = random_id() % kTurns;
};

const transport::LinkModel& PeerMemory::model_into(Device device, const Deadline& deadline) {
  channel_->open_rails(*this, device, deadline);
  return model();
}

}  // namespace

std::shared_ptr<transport::Channel> open_channel(Nics& nics, const transport::Remote& remote,
                                                 const transport::Handshake& handshake,
                                                 const Deadline& deadline) {
  auto channel = std::make_shared<FabricChannel>(nics, remote);
  try {
    channel->connect(handshake, deadline);
  } catch (const Error& error) {
    // Ends what the owner holds for it.
    if (transport::is_transport_failure(error)) handshake({});
    throw;
  }
  return channel;
}

}  // namespace shardwire::libfabric
