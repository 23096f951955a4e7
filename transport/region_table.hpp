#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#include "net/connection.hpp"
#include "transport/transport.hpp"

namespace shardwire::transport {

/// A region as the owner's request handlers see it. They may outlive the memory.
class PublishedRegion : Immovable {
 public:
  /// For each transport: what importers need, or why it cannot serve the region.
  using Descriptions = std::map<std::string, std::variant<Bytes, Error>, std::less<>>;

  PublishedRegion(RegionId id, const Memory& memory, Descriptions descriptions)
      : id_(id), memory_(memory), descriptions_(std::move(descriptions)) {}

  [[nodiscard]] RegionId id() const { return id_; }
  [[nodiscard]] const Memory& memory() const { return memory_; }
  [[nodiscard]] const Descriptions& descriptions() const { return descriptions_; }

  /// Keeps the memory from being freed while it is held. Throws VersionRevoked if it is too late.
  [[nodiscard]] std::shared_lock<std::shared_mutex> hold() const;
  /// Tells `importer` when the region is withdrawn, so that it lets go of its mapping.
  void add_importer(const std::shared_ptr<net::Connection>& importer);

 private:
  friend class RegionTable;
  void withdraw();

  RegionId id_;
  Memory memory_;
  Descriptions descriptions_;
  mutable std::shared_mutex in_use_;
  bool withdrawn_ = false;
  std::mutex importers_mutex_;
  std::vector<std::weak_ptr<net::Connection>> importers_;
};

/// The memory that peers may name in their requests.
class RegionTable {
 public:
  void publish(std::shared_ptr<PublishedRegion> region);
  /// Returns once no request handler can touch the region's memory.
  void withdraw(RegionId id);
  /// Throws VersionRevoked for a region that is not, or no longer, published.
  [[nodiscard]] std::shared_ptr<PublishedRegion> find(RegionId id) const;
  [[nodiscard]] std::size_t size() const;

 private:
  mutable std::mutex mutex_;
  std::unordered_map<RegionId, std::shared_ptr<PublishedRegion>> regions_;
};

}  // namespace shardwire::transport
