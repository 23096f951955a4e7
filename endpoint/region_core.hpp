#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "core/concurrency/release_signal.hpp"
#include "endpoint/descriptor.hpp"
#include "endpoint/endpoint_core.hpp"

namespace shardwire::endpoint {

class RegionCore : Immovable {
 public:
  /// Memory that is `constant` is never a destination.
  RegionCore(std::shared_ptr<EndpointCore> endpoint, std::byte* data, std::int64_t size,
             bool constant, const RegionOptions& options);
  ~RegionCore() { close(); }

  [[nodiscard]] const EndpointCore& endpoint() const { return *endpoint_; }
  [[nodiscard]] const Descriptor& descriptor() const { return descriptor_; }
  [[nodiscard]] Device device() const { return device_; }
  [[nodiscard]] bool constant() const { return constant_; }
  /// Refuses a closed region.
  [[nodiscard]] Window window() const;
  [[nodiscard]] CallTracker& calls() { return calls_; }
  void close();

 private:
  std::shared_ptr<datapath::Region> register_bytes(std::byte* data, std::int64_t size,
                                                   bool writable) const;

  std::shared_ptr<EndpointCore> endpoint_;
  CallTracker calls_{"region", endpoint_->calls};
  Hold owner_;
  Device device_;
  bool constant_;
  Descriptor descriptor_;
  std::stop_source closing_;
  ReleaseSignal released_;
  datapath::Block word_;
  mutable std::mutex mutex_;
  std::optional<Window> window_;
  std::optional<OnClose> with_endpoint_;
};

}  // namespace shardwire::endpoint
