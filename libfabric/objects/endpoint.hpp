#pragma once

#include <rdma/fi_endpoint.h>

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "libfabric/objects/domain.hpp"

namespace shardwire::libfabric {

/// A peer's entry in an endpoint's address vector.
using PeerHandle = std::shared_ptr<const fi_addr_t>;

/// A reliable datagram endpoint with its completion queue and address vector, used by one thread.
/// Once it is destroyed, nothing touches memory on its behalf.
class Endpoint : Immovable {
 public:
  /// Gets the context of an operation, and the reason if it has failed.
  using Completion = std::function<void(void* context, const std::string& failure)>;

  explicit Endpoint(const Domain& domain);

  [[nodiscard]] fid_ep* get() const { return endpoint_.get(); }
  [[nodiscard]] const Bytes& address() const { return address_; }
  /// How many operations may be in progress.
  [[nodiscard]] std::size_t depth() const { return depth_; }

  /// EFA serves a read only if both ends have inserted each other.
  PeerHandle insert(const Bytes& address);
  /// Removes the peers whose handles have all been dropped.
  void remove_unused();

  /// Lets the provider work, and reports what has ended. Returns whether anything has.
  bool poll(const Completion& completed);
  /// Readable when there is more to poll, or -1 if the provider cannot tell.
  [[nodiscard]] int events() const { return events_; }
  /// Whether it is safe to sleep on `events` now.
  [[nodiscard]] bool may_sleep() const;

 private:
  const Domain* domain_;
  std::size_t depth_;
  int events_ = -1;
  Owned<fid_cq> completions_;
  Owned<fid_av> addresses_;
  Owned<fid_ep> endpoint_;
  Bytes address_;
  std::map<Bytes, PeerHandle> peers_;
};

}  // namespace shardwire::libfabric
