#include <algorithm>
#include <atomic>
#include <bit>
#include <utility>

#include "core/log.hpp"
#include "core/mapping.hpp"
#include "layout/host_copy.hpp"
#include "net/rpc/message.hpp"
#include "net/socket.hpp"
#include "transport/local.hpp"
#include "transport/local_gpu.hpp"
#include "transport/process_memory.hpp"

namespace shardwire::transport {
namespace {

/// Below this, waking another thread costs more than the copy.
constexpr std::int64_t kInlineBytes = 64 * kKiB;
constexpr std::size_t kFilesPerRequest = 64;
constexpr LinkModel kForbiddenLink{.readable = false};

class LocalMemory final : public RemoteMemory {
 public:
  LocalMemory(const RegionDescription& region, std::shared_ptr<Mapping> mapping)
      : RemoteMemory(region.id, region.size, kMappedLink),
        mapping_(std::move(mapping)),
        base_(mapping_->data()) {}
  LocalMemory(const RegionDescription& region, std::uint64_t address, const LinkModel& model)
      : RemoteMemory(region.id, region.size, model), base_(std::bit_cast<std::byte*>(address)) {}

  [[nodiscard]] const std::byte* mapping() const override { return mapping_ ? base_ : nullptr; }
  /// In this process if mapped, else in the owner.
  [[nodiscard]] std::byte* base() const { return base_; }

 private:
  std::shared_ptr<Mapping> mapping_;
  std::byte* base_;
};

class LocalChannel final : public Channel {
 public:
  LocalChannel(std::shared_ptr<net::Reactor> reactor, std::shared_ptr<net::Connection> connection,
               const wire::LocalAnswerT& answer, std::string peer)
      : reactor_(std::move(reactor)),
        connection_(std::move(connection)),
        owner_(net::peer_process(connection_->socket()), answer.nonce_address, answer.nonce),
        probe_errno_(owner_.probe()),
        peer_(std::move(peer)) {}

  std::vector<std::shared_ptr<RemoteMemory>> import(std::span<const RegionDescription> regions,
                                                    const Deadline& deadline) override {
    std::vector<std::shared_ptr<RemoteMemory>> imported(regions.size());
    std::vector<std::size_t> shared;
    for (std::size_t i = 0; i < regions.size(); ++i) {
      auto details = net::decode<wire::LocalRegionT>(regions[i].details);
      if (details.gpu) {
        imported[i] = import_local_gpu(regions[i], std::move(details), connection_, peer_);
      } else if (details.shared) {
        shared.push_back(i);
      } else {
        imported[i] = std::make_shared<LocalMemory>(regions[i], details.address, process_link());
      }
    }
    for (std::size_t first = 0; first < shared.size(); first += kFilesPerRequest) {
      const auto group =
          std::span(shared).subspan(first, std::min(kFilesPerRequest, shared.size() - first));
      wire::RegionListT request;
      for (const std::size_t i : group) request.regions.push_back(regions[i].id);
      const auto files =
          connection_->call(wire::Verb::MapRegions, net::encode(request), deadline).files;
      if (files.size() != group.size()) invalid("{} sent the wrong number of files", peer_);
      for (std::size_t k = 0; k < group.size(); ++k) {
        const RegionDescription& region = regions[group[k]];
        imported[group[k]] =
            std::make_shared<LocalMemory>(region, Mapping::of_peer(files[k], region.size));
      }
    }
    return imported;
  }

  JobId read(Job job) override {
    std::int64_t bytes = 0;
    for (const Segment& segment : job.segments) bytes += layout::total_bytes(segment.copy);
    const bool on_gpu = job.segments.front().source->model().gpu_kernel;
    auto run = [this, on_gpu, job = std::move(job)] {
      Outcome outcome;
      try {
        if (on_gpu) copy_between_gpus(job);
        outcome.operations = on_gpu ? 1 : copy(job);
      } catch (...) {
        outcome.error = current_error();
      }
      job.done(std::move(outcome));
    };
    if (on_gpu) {
      reactor_->post_blocking(std::move(run));
    } else if (bytes <= kInlineBytes) {
      run();
    } else {
      reactor_->post(std::move(run));
    }
    return 0;
  }

  /// A copy depends on no peer, and ends soon by itself.
  void cancel(JobId /*job*/) override {}

  [[nodiscard]] bool healthy() const override { return !broken_ && !connection_->closed(); }

 private:
  const LinkModel& process_link() {
    if (probe_errno_ == 0) return kProcessLink;
    static OnceLog once;
    once.log("process_vm_readv", LogLevel::Info,
             fmt::format("cannot read the memory of {} ({}), so it packs what was put in place; "
                         "tensors from Volume.empty need no packing",
                         peer_, errno_text(probe_errno_)));
    return kForbiddenLink;
  }

  std::uint64_t copy(const Job& job) {
    RunStream remote(layout::Side::Source);
    RunStream local(layout::Side::Destination);
    std::uint64_t mapped_copies = 0;
    for (const Segment& segment : job.segments) {
      const auto& source = static_cast<const LocalMemory&>(*segment.source);
      std::byte* destination = segment.destination->memory().data;
      if (source.mapping() != nullptr) {
        layout::copy_on_host(segment.copy, source.base(), destination,
                             job.large ? layout::Reuse::Later : layout::Reuse::Soon);
        ++mapped_copies;
      } else {
        remote.add(source.base(), segment.copy);
        local.add(destination, segment.copy);
      }
    }
    if (remote.size() > 0) read_process(remote, local);
    return mapped_copies + remote.runs();
  }

  void read_process(RunStream& remote, RunStream& local) {
    int number = owner_.read(remote, local);
    if (number == 0) number = owner_.probe();
    if (number == 0) return;
    // A new channel probes anew, and finds out whether the owner died or the call is now forbidden.
    broken_ = true;
    fail(ErrorCode::PeerLost, "cannot read the memory of {}: {}", peer_, errno_text(number));
  }

  std::shared_ptr<net::Reactor> reactor_;
  std::shared_ptr<net::Connection> connection_;
  ProcessMemory owner_;
  int probe_errno_;
  std::string peer_;
  std::atomic<bool> broken_ = false;
};

}  // namespace

std::shared_ptr<Channel> connect_local(const net::Network& network, const std::string& peer,
                                       const Bytes& answer, const Deadline& deadline) {
  const auto details = net::decode<wire::LocalAnswerT>(answer);
  auto connection =
      net::Connection::dial(network, {net::SocketAddress::abstract(details.socket)}, peer);
  if (connection->dial_errno() == ECONNREFUSED) {
    fail(ErrorCode::Unsupported, "{} is on another host or in another network namespace", peer);
  }
  connection->call(wire::Verb::MapRegions, net::encode(wire::RegionListT{}), deadline);
  return std::make_shared<LocalChannel>(network.reactor, std::move(connection), details, peer);
}

}  // namespace shardwire::transport
