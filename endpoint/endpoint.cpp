#include "shardwire/endpoint.hpp"

#include <utility>

#include "core/text.hpp"
#include "endpoint/assisted_write.hpp"
#include "endpoint/batch_core.hpp"

namespace shardwire {
namespace {

MetricList read_out_endpoint(const endpoint::EndpointCore& core) {
  MetricList list;
  core.data_path.read_out(list);
  list.calls("prepare", core.prepares);
  list.calls("notify", core.notifies);
  core.reads.read_out("read", list);
  core.writes.read_out("write", list);
  return list;
}

}  // namespace

Region::Region(std::shared_ptr<endpoint::RegionCore> core) : core_(std::move(core)) {}

std::string Region::descriptor() const {
  static_cast<void>(core_->window());
  return endpoint::encode_descriptor(core_->descriptor());
}

std::int64_t Region::size() const {
  return core_->descriptor().size;
}

bool Region::writable() const {
  return core_->descriptor().writable;
}

Device Region::device() const {
  return core_->device();
}

void Region::close() {
  close_for_user(core_, core_->calls());
}

RemoteRegion::RemoteRegion(std::shared_ptr<const endpoint::Descriptor> descriptor)
    : descriptor_(std::move(descriptor)) {}

std::int64_t RemoteRegion::size() const {
  return descriptor_->size;
}

bool RemoteRegion::writable() const {
  return descriptor_->writable;
}

std::string RemoteRegion::address() const {
  return descriptor_->address;
}

Batch::Batch(std::shared_ptr<endpoint::BatchCore> core) : core_(std::move(core)) {}

Handle<Report> Batch::post(PostOptions options) {
  return endpoint::BatchCore::post(core_, std::move(options));
}

Report Batch::run(const PostOptions& options) {
  const auto core = core_;  // The log handler may destroy this Batch.
  return core->run(options);
}

void Batch::close() {
  close_for_user(core_, core_->calls());
}

Endpoint::Endpoint(const EndpointOptions& options)
    : core_(make_process_bound<endpoint::EndpointCore>(options)) {}

Region Endpoint::register_memory(void* data, std::int64_t size, const RegionOptions& options) {
  return Region(make_process_bound<endpoint::RegionCore>(core_, static_cast<std::byte*>(data), size,
                                                         false, options));
}

Region Endpoint::register_memory(const void* data, std::int64_t size,
                                 const RegionOptions& options) {
  return Region(make_process_bound<endpoint::RegionCore>(
      core_, static_cast<std::byte*>(const_cast<void*>(data)), size, true, options));
}

RemoteRegion Endpoint::import_region(std::string_view descriptor) const {
  const Call call(core_->calls, kDefaultTimeout);
  return RemoteRegion(
      std::make_shared<endpoint::Descriptor>(endpoint::parse_descriptor(descriptor)));
}

Batch Endpoint::prepare(const std::vector<RegionCopies>& copies, bool write,
                        const PrepareOptions& options) {
  std::vector<endpoint::BatchCore::Entry> entries;
  entries.reserve(copies.size());
  for (const RegionCopies& entry : copies) {
    entries.push_back({entry.local.core_, entry.remote.descriptor_, entry.copies});
  }
  const auto core = core_;
  return Batch(core->prepares.measure(
      [&] { return make_process_bound<endpoint::BatchCore>(core, entries, write, options); }));
}

Batch Endpoint::prepare_read(const std::vector<RegionCopies>& copies,
                             const PrepareOptions& options) {
  return prepare(copies, false, options);
}

Batch Endpoint::prepare_write(const std::vector<RegionCopies>& copies,
                              const PrepareOptions& options) {
  return prepare(copies, true, options);
}

Batch Endpoint::prepare_read(const Region& local, const RemoteRegion& remote,
                             std::vector<StridedCopy> copies, const PrepareOptions& options) {
  return prepare({{local, remote, std::move(copies)}}, false, options);
}

Batch Endpoint::prepare_write(const Region& local, const RemoteRegion& remote,
                              std::vector<StridedCopy> copies, const PrepareOptions& options) {
  return prepare({{local, remote, std::move(copies)}}, true, options);
}

void Endpoint::notify(const std::string& address, std::string_view message, Seconds timeout) {
  const Call call(core_->calls, timeout);
  // Connections are kept by id, and an address is all that is known of this peer.
  const datapath::PeerAddress peer = endpoint::endpoint_address(
      VolumeId{std::hash<std::string>()(address)}, address, core_->data_path.address().host);
  core_->notifies.measure(
      [&] { endpoint::send_notification(core_->data_path, peer, message, call.deadline()); });
}

std::vector<Notification> Endpoint::notifications(Seconds timeout, std::size_t most) {
  const Call call(core_->calls, timeout);
  return core_->write_server.notifications().take(most, call.deadline());
}

int Endpoint::notification_fd() const {
  return core_->write_server.notifications().fd();
}

std::string Endpoint::address() const {
  return core_->data_path.address().address;
}

Counters Endpoint::counters() const {
  return read_out_endpoint(*core_).counters();
}

Metrics Endpoint::metrics(const Labels& labels) const {
  return read_out_endpoint(*core_).labelled("endpoint", format_id(core_->data_path.address().id),
                                            labels);
}

void Endpoint::close() {
  close_for_user(core_, core_->calls);
}

}  // namespace shardwire
