#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "core/immovable.hpp"
#include "core/mapping.hpp"
#include "verbs/devices/driver.hpp"
#include "verbs/devices/port_choice.hpp"

namespace shardwire::verbs {

/// An open RDMA device, with the objects that all of its queue pairs share.
class Device : Immovable {
 public:
  explicit Device(ibv_device* device);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const ibv_device_attr& limits() const { return limits_; }
  [[nodiscard]] ibv_context* context() const { return context_.get(); }
  [[nodiscard]] ibv_pd* domain() const { return domain_.get(); }
  [[nodiscard]] ibv_comp_channel* completion_events() const { return completion_events_.get(); }
  /// For the queues that nothing is ever posted to.
  [[nodiscard]] ibv_cq* idle_completions() const { return idle_completions_.get(); }
  /// A byte for READs whose result nobody wants.
  [[nodiscard]] ibv_sge sink() const;

  /// A port that cannot be queried is down.
  [[nodiscard]] ibv_port_attr query_port(std::uint8_t number) const;
  [[nodiscard]] PortFacts inspect_port(std::uint8_t number) const;

  /// Takes what a verbs call made. If it made nothing, throws for the errno that it left.
  template <class Object>
  Handle<Object> own(Object* object, std::string_view action) const {
    if (object == nullptr) fail_to(action);
    return Handle<Object>(object);
  }

 private:
  [[noreturn]] void fail_to(std::string_view action) const;

  std::string name_;
  ibv_device_attr limits_{};
  Handle<ibv_context> context_;
  Handle<ibv_pd> domain_;
  Handle<ibv_comp_channel> completion_events_;
  Handle<ibv_cq> idle_completions_;
  std::shared_ptr<Mapping> sink_page_ = Mapping::anonymous(1);
  Handle<ibv_mr> sink_;
};

std::string device_name(const ibv_device& device);

}  // namespace shardwire::verbs
