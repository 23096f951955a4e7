#include "endpoint/region.hpp"

#include <utility>

#include "core/fail.hpp"
#include "core/mapping.hpp"
#include "core/random.hpp"
#include "transport/region_table.hpp"

namespace shardwire::endpoint {

Region::Region(std::shared_ptr<Transports> transports, const transport::Memory& memory,
               Access access, std::shared_ptr<void> keep_alive)
    : keep_alive_(std::move(keep_alive)),
      transports_(std::move(transports)),
      id_(random_id()),
      memory_(memory),
      access_(access) {
  if (access == Access::Published) publish();
  ++transports_->regions_registered;
}

Region::~Region() {
  if (access_ == Access::Published) transports_->published->withdraw(id_);
}

void Region::publish() {
  transport::PublishedRegion::Descriptions descriptions;
  for (const auto& transport : transports_->preferred_first) {
    const std::string name(transport->name());
    try {
      descriptions.emplace(name, registration(*transport).describe());
    } catch (const Error& error) {
      if (!transports_->automatic) throw;
      transports_->fallbacks.log(
          "register " + name, LogLevel::Warning,
          fmt::format("some memory is not served over {}: {}", name, error.what()));
      descriptions.emplace(name, error);
    }
  }
  transports_->published->publish(
      std::make_shared<transport::PublishedRegion>(id_, memory_, std::move(descriptions)));
}

const transport::Registration& Region::registration(transport::Transport& transport) {
  const std::lock_guard lock(mutex_);
  for (const auto& [owner, registration] : registrations_) {
    if (owner == &transport) return *registration;
  }
  return *registrations_.emplace_back(&transport, transport.register_memory(id_, memory_, access_))
              .second;
}

std::shared_ptr<Region> allocate_region(const std::shared_ptr<Transports>& transports,
                                        std::int64_t size, Access access) {
  const auto pages =
      access == Access::Published ? Mapping::shareable(size) : Mapping::anonymous(size);
  return std::make_shared<Region>(transports, transport::Memory{pages->data(), size, pages->fd()},
                                  access, pages);
}

}  // namespace shardwire::endpoint
