#include "endpoint/region_core.hpp"

#include <bit>
#include <utility>

#include "core/checked.hpp"
#include "core/random.hpp"
#include "datapath/memory/generation.hpp"

namespace shardwire::endpoint {

RegionCore::RegionCore(std::shared_ptr<EndpointCore> endpoint, std::byte* data, std::int64_t size,
                       bool constant, const RegionOptions& options)
    : endpoint_(std::move(endpoint)), owner_(options.owner), constant_(constant) {
  const Call call(endpoint_->calls, kDefaultTimeout);
  if (size < 0) invalid("a region cannot have {} bytes", size);
  if (size > 0 && data == nullptr) invalid("a region of {} bytes cannot start at null", size);
  if (constant && options.writable) invalid("read-only memory cannot be registered as writable");
  checked_add(std::bit_cast<std::int64_t>(data), size);

  word_ = endpoint_->data_path.volume_memory().allocate(datapath::kGenerationBytes);
  Window window{.size = size, .writable = options.writable, .closing = closing_.get_token()};
  if (size > 0) {
    device_ = device_of(data);
    // The hold goes last, so whoever waits for it finds the memory deregistered.
    struct Held {
      Hold hold;
      std::shared_ptr<datapath::Region> memory;
    };
    const auto held = std::make_shared<Held>(
        Held{released_.hold(), register_bytes(data, size, options.writable)});
    window.memory = {held, held->memory.get()};
    window.offset = data - window.memory->data();
  }
  const datapath::PeerAddress& self = endpoint_->data_path.address();
  const datapath::Block room = endpoint_->write_server.notifications().room_word();
  descriptor_ = {{.owner = self.id,
                  .address = self.address,
                  .host = self.host,
                  .id = random_id(),
                  .region = window.memory ? window.memory->id() : 0,
                  .offset = window.offset,
                  .size = size,
                  .word_region = word_.region->id(),
                  .word_offset = word_.offset,
                  .writable = options.writable,
                  .on_gpu = device_.is_gpu(),
                  .start = options.writable ? std::bit_cast<std::int64_t>(data) : 0,
                  .room_region = room.region ? room.region->id() : 0,
                  .room_offset = room.offset}};
  datapath::set_generation(word_.data(), descriptor_.id);
  window_ = window;
  endpoint_->write_server.admit(descriptor_.id, std::move(window));
  with_endpoint_.emplace(endpoint_->closing.get_token(), [this] { close(); });
}

std::shared_ptr<datapath::Region> RegionCore::register_bytes(std::byte* data, std::int64_t size,
                                                             bool writable) const {
  using datapath::Access;
  datapath::DataPath& data_path = endpoint_->data_path;
  // A GPU's memory is registered by the allocation, so a NIC that could write this region could
  // write its neighbours. All writes to it are assisted.
  if (device_.is_gpu()) {
    return data_path.gpu_regions().of(gpu::find_allocation(data, size), Access::Both);
  }
  const Access access = writable ? Access::Writable : constant_ ? Access::Published : Access::Both;
  // Peers hold keys to the old pages, so to them a remapped region is a closed one.
  auto watch = std::make_shared<datapath::RemapWatch>(
      [word = word_] { datapath::set_generation(word.data(), 0); });
  watch->add(data, size);
  return data_path.register_memory(data, size, access, std::move(watch));
}

Window RegionCore::window() const {
  if (endpoint_->calls.in_forked_child()) invalid("the region was made before a fork");
  const std::lock_guard lock(mutex_);
  if (!window_) invalid("the region is closed");
  return *window_;
}

void RegionCore::close() {
  calls_.close([this] {
    std::unique_lock lock(mutex_);
    auto window = std::exchange(window_, std::nullopt);
    lock.unlock();
    datapath::set_generation(word_.data(), 0);
    endpoint_->write_server.dismiss(descriptor_.id);
    closing_.request_stop();
    window.reset();
    released_.wait_uninterruptibly();
    word_ = {};
    owner_.reset();
  });
}

}  // namespace shardwire::endpoint
