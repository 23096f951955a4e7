#include <utility>

#include "endpoint/queue/queue_core.hpp"
#include "shardwire/endpoint.hpp"

namespace shardwire {

Queue::Queue(std::shared_ptr<endpoint::QueueCore> core) : core_(std::move(core)) {}

std::uint64_t Queue::read(const Blocks& blocks, std::optional<std::string_view> notify,
                          const CudaStreams& streams) {
  const auto core = core_;  // The log handler may destroy this Queue.
  return core->post(false, blocks, notify, streams);
}

std::uint64_t Queue::write(const Blocks& blocks, std::optional<std::string_view> notify,
                           const CudaStreams& streams) {
  const auto core = core_;
  return core->post(true, blocks, notify, streams);
}

std::size_t Queue::poll(std::span<Completion> completions, Seconds timeout) {
  const auto core = core_;
  return core->poll(completions, timeout);
}

void Queue::wait() {
  const auto core = core_;
  core->wait();
}

int Queue::fd() {
  return core_->fd();
}

void Queue::cancel() {
  wait_or_defer(core_->calls(), [core = core_] { core->cancel(); });
}

std::string Queue::transport() const {
  return core_->transport();
}

void Queue::close() {
  close_for_user(core_, core_->calls());
}

Queue Endpoint::prepare_queue(const std::vector<Region>& local,
                              const std::vector<RemoteRegion>& remote,
                              const QueueOptions& options) {
  std::vector<std::shared_ptr<endpoint::RegionCore>> regions;
  regions.reserve(local.size());
  for (const Region& region : local) regions.push_back(region.core_);
  endpoint::Remotes remotes;
  remotes.reserve(remote.size());
  for (const RemoteRegion& region : remote) remotes.push_back(region.descriptor_);
  const auto core = core_;
  return Queue(core->prepares.measure(
      [&] { return make_process_bound<endpoint::QueueCore>(core, regions, remotes, options); }));
}

}  // namespace shardwire
