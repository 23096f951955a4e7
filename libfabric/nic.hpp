#pragma once

#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

#include "core/concurrency/inbox.hpp"
#include "core/mapping.hpp"
#include "libfabric/read_queue.hpp"
#include "libfabric/wire_generated.h"

namespace shardwire::libfabric {

/// A domain, and the thread that makes all calls on its endpoints.
class Nic : Immovable {
 public:
  /// `number` is what peers call it.
  Nic(std::uint32_t number, Provider provider, Info info);
  ~Nic();

  [[nodiscard]] std::uint32_t number() const { return number_; }
  [[nodiscard]] const Domain& domain() const { return domain_; }
  [[nodiscard]] const std::shared_ptr<Inbox>& inbox() const { return inbox_; }

  [[nodiscard]] wire::KeyT key_of(const MemoryRegion& region) const;
  /// A word for peers' probes to read.
  [[nodiscard]] wire::KeyT probe_source() const { return key_of(probe_region_); }
  /// A job that reads a peer's such word.
  [[nodiscard]] QueuedJob probe(PeerHandle peer, const wire::KeyT& source) const;

  // Only its thread may call these.

  /// The open queue, or else a new one.
  std::shared_ptr<ReadQueue> read_queue();
  /// The endpoint that serves one more reader, until `drop_unused` finds it let go. Where reads are
  /// emulated, only closing it stops those in progress, so each reader gets its own.
  std::shared_ptr<Endpoint> serving_endpoint();
  void drop_unused();

 private:
  void run();
  bool poll_all();
  /// Returns whether an endpoint has woken it.
  bool sleep(Clock::duration idle);

  std::uint32_t number_;
  Domain domain_;
  std::shared_ptr<Mapping> probe_page_;
  transport::Registration probe_memory_;
  MemoryRegion probe_region_;
  std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();

  // Only its thread touches these.
  std::shared_ptr<ReadQueue> reading_;
  std::vector<std::shared_ptr<Endpoint>> serving_;
  bool stopping_ = false;

  std::thread thread_;
};

}  // namespace shardwire::libfabric
