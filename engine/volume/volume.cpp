#include "shardwire/volume.hpp"

#include <utility>

#include "core/tensor/tensor.hpp"
#include "core/text.hpp"
#include "engine/records/record_keys.hpp"
#include "engine/volume/publisher.hpp"
#include "engine/volume/volume_core.hpp"
#include "gpu/streams.hpp"

namespace shardwire {
namespace {

/// Like cudaFree, letting go of the block waits for the kernels that may still be using it.
Hold until_gpu_is_idle(const datapath::Block& block) {
  return {block.data(), [region = block.region, home = HomeProcess()](void*) {
            if (!home.is_current()) return;
            const InterruptScope uninterruptible([] { return false; });
            try {
              gpu::await_streams({region->device()}, {}, Deadline(Seconds::max()));
            } catch (const Error& error) {
              log(LogLevel::Debug, error.what());
            }
          }};
}

MetricList read_out_volume(const engine::VolumeCore& volume) {
  MetricList list = volume.read_out();
  list.calls("put", volume.puts);
  list.calls("publish", volume.publishes);
  list.calls("retract", volume.retracts);
  list.calls("wait_pulled", volume.waits_for_pulls);
  return list;
}

}  // namespace

Volume::Volume(const std::string& registry, const VolumeOptions& options)
    : core_(make_process_bound<engine::VolumeCore>(registry, options)) {
  const datapath::PeerAddress& self = core_->data_path.address();
  engine::announce_process(*core_->directory, engine::record_keys::volume(self.id), self.id,
                           self.address);
}

void Volume::put(const std::string& key, const TensorView& tensor, const PutOptions& options) {
  put(Part{key, tensor}, options);
}

void Volume::put(const Part& part, const PutOptions& options) {
  put_batch({part}, options);
}

void Volume::put_batch(const std::vector<Part>& parts, const PutOptions& options,
                       const std::map<std::string, std::span<const std::byte>>& values) {
  const Call call(core_->calls, options.timeout);
  std::vector<Part> all = parts;
  for (const auto& [key, value] : values) {
    // NOLINTNEXTLINE(cppcoreguidelines-pro-type-const-cast): a source is only read.
    all.push_back({key, {const_cast<std::byte*>(value.data()), DType::UInt8, {std::ssize(value)}}});
  }
  core_->puts.measure([&] { core_->keys.put(all, values.size(), options, call.deadline()); });
}

void Volume::put_bytes(const std::string& key, std::span<const std::byte> value,
                       const PutOptions& options) {
  put_batch({}, options, {{key, value}});
}

TensorView Volume::empty(const Shape& shape, DType dtype, Device device) {
  const Call call(core_->calls, kDefaultTimeout);
  const datapath::Block block =
      core_->data_path.volume_memory(device).allocate(count_bytes(shape, dtype));
  return {.data = block.data(),
          .dtype = dtype,
          .shape = shape,
          .owner = device.is_gpu() ? until_gpu_is_idle(block) : block.region};
}

Share Volume::share(const std::string& name, std::vector<Part> parts, const ShareOptions& options) {
  const auto core = core_;  // A callback may destroy this Volume.
  return Share(core->shares.add(
      make_process_bound<engine::Publisher>(core, name, std::move(parts), nullptr, options)));
}

Share Volume::share(const std::string& name, PartsProvider parts, const ShareOptions& options) {
  if (!parts) invalid("share needs parts");
  const auto core = core_;
  std::vector<Part> first = parts();
  return Share(core->shares.add(make_process_bound<engine::Publisher>(core, name, std::move(first),
                                                                      std::move(parts), options)));
}

std::string Volume::address() const {
  return core_->data_path.address().address;
}

Counters Volume::counters() const {
  return read_out_volume(*core_).counters();
}

Metrics Volume::metrics(const Labels& labels) const {
  return read_out_volume(*core_).labelled("volume", format_id(core_->data_path.address().id),
                                          labels);
}

void Volume::close() {
  close_for_user(core_, core_->calls);
}

Share::Share(std::shared_ptr<engine::Publisher> publisher) : publisher_(std::move(publisher)) {}

void Share::publish(std::uint64_t version, const CudaStreams& streams) {
  const auto publisher = publisher_;  // A callback may destroy this Share.
  publisher->volume().publishes.measure([&] { publisher->publish(version, streams); });
}

void Share::retract() {
  const auto publisher = publisher_;
  publisher->volume().retracts.measure([&] { publisher->retract(); });
}

void Share::release() {
  const auto publisher = publisher_;
  publisher->release();
}

bool Share::restore(const CudaStreams& streams) {
  return publisher_->restore(streams);
}

bool Share::serves(std::span<const std::span<const std::byte>> memory) const {
  return publisher_->serves(memory);
}

void Share::update(std::uint64_t version, const std::function<void()>& body,
                   const CudaStreams& streams) {
  Share self = *this;
  self.check_version(version);
  const bool was_offered = self.version().has_value();
  self.retract();
  try {
    body();
  } catch (...) {
    // What the body threw says more than a failure of this would.
    if (was_offered) attempt([&] { self.restore(streams); });
    throw;
  }
  self.publish(version, streams);
}

void Share::check_version(std::uint64_t version) const {
  publisher_->check_version(version);
}

void Share::wait_pulled(std::int64_t readers, Seconds timeout) {
  const auto publisher = publisher_;
  publisher->volume().waits_for_pulls.measure(
      [&] { publisher->wait_pulled(readers, {}, timeout); });
}

void Share::wait_pulled(std::int64_t readers, std::uint64_t version, Seconds timeout) {
  const auto publisher = publisher_;
  publisher->volume().waits_for_pulls.measure(
      [&] { publisher->wait_pulled(readers, version, timeout); });
}

std::optional<std::uint64_t> Share::version() const {
  return publisher_->version();
}

void Share::close() {
  close_for_user(publisher_, publisher_->calls());
}

}  // namespace shardwire
