#include "datapath/memory/region.hpp"

#include <utility>

#include "core/fail.hpp"
#include "core/mapping.hpp"
#include "gpu/copy.hpp"
#include "transport/region_table.hpp"

namespace shardwire::datapath {

Region::Region(std::shared_ptr<Transports> transports, const transport::Memory& memory,
               Access access, Hold keep_alive, std::shared_ptr<RemapWatch> watch)
    : keep_alive_(std::move(keep_alive)),
      transports_(std::move(transports)),
      id_(++transports_->next_region),
      memory_(memory),
      access_(access),
      watch_(std::move(watch)) {
  if (memory.device.is_gpu()) {
    allocation_ = gpu::find_allocation(memory.data, memory.size);
    gpu::prepare_kernel(memory.device);
  }
  if (is_published(access)) publish();
  ++transports_->regions_registered;
}

Region::~Region() {
  if (is_published(access_)) transports_->published->withdraw(id_);
}

bool Region::is_stale() const {
  return allocation_ ? !gpu::still_allocated(*allocation_) : watch_ && watch_->saw_remap();
}

void Region::publish() {
  using Description = transport::PublishedRegion::Description;
  transport::PublishedRegion::Descriptions descriptions;
  for (const auto& transport : transports_->preferred_first) {
    const std::string name(transport->name());
    try {
      const transport::Registration* held = registration(*transport);
      descriptions[name] = held != nullptr
                               ? Description{.details = held->describe(), .lent = held->is_lent()}
                               : Description{.staged = true};
    } catch (const Error& error) {
      if (!transports_->automatic) throw;
      transports_->fallbacks.log(
          "register " + name, LogLevel::Warning,
          fmt::format("some memory is not served over {}: {}", name, error.what()));
      descriptions[name].refusal = error;
    }
  }
  transports_->published->publish(
      std::make_shared<transport::PublishedRegion>(id_, memory_, std::move(descriptions)));
}

const transport::Registration* Region::registration(transport::Transport& transport) {
  const std::lock_guard lock(mutex_);
  for (const auto& [owner, registration] : registrations_) {
    if (owner == &transport) return registration.get();
  }
  auto made = allocation_ ? register_gpu_memory(transport) : register_host_memory(transport);
  return registrations_.emplace_back(&transport, std::move(made)).second.get();
}

std::unique_ptr<transport::Registration> Region::register_host_memory(
    transport::Transport& transport) {
  const bool watched = watch_ && transport.pins_memory();
  if (watched) watch_->before_pinning();
  auto made = transport.register_memory(memory_, access_);
  if (watched) watch_->after_pinning();
  return made;
}

std::unique_ptr<transport::Registration> Region::register_gpu_memory(
    transport::Transport& transport) {
  std::string reason = "it never does";
  try {
    auto made = transport.register_gpu_memory(memory_, access_);
    if (made || !transports_->require_gpu_direct) return made;
  } catch (const Error& error) {
    if (!transport::is_transport_failure(error)) throw;
    reason = error.what();
  }
  const std::string way = fmt::format("{} and {}", transport.name(), to_string(device()));
  if (transports_->require_gpu_direct) {
    fail(ErrorCode::Unsupported,
         "require_gpu_direct is set, but {} cannot reach the memory of {}: {}", transport.name(),
         to_string(device()), reason);
  }
  transports_->fallbacks.log(
      way, LogLevel::Warning,
      fmt::format("staging through pinned host memory between {}: {}", way, reason));
  return nullptr;
}

std::byte* Region::pinned_on(Device device) {
  const std::lock_guard lock(mutex_);
  if (!pinned_) pinned_.emplace(device, memory_.data, memory_.size);
  return pinned_->on(device);
}

std::shared_ptr<Region> allocate_region(const std::shared_ptr<Transports>& transports,
                                        std::int64_t size, Access access, Device device) {
  if (device.is_gpu()) {
    const auto block = gpu::allocate(device, size);
    const transport::Memory memory{.data = block.get(), .size = size, .device = device};
    return std::make_shared<Region>(transports, memory, access, block);
  }
  if (access == Access::Published) {
    if (const auto own = transports->preferred_first.front()->allocate(size)) {
      return std::make_shared<Region>(transports, transport::Memory{own.get(), size}, access, own);
    }
  }
  const auto pages =
      access == Access::Published ? Mapping::shareable(size) : Mapping::anonymous(size);
  return std::make_shared<Region>(transports, transport::Memory{pages->data(), size, pages->fd()},
                                  access, pages);
}

}  // namespace shardwire::datapath
