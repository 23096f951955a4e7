#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/concurrency/release_signal.hpp"
#include "net/rpc/connection.hpp"
#include "transport/transport.hpp"

namespace shardwire::transport {

/// A region as the owner's request handlers see it. They may outlive the memory.
class PublishedRegion : Immovable {
  struct EndUse {
    void operator()(const PublishedRegion* region) const;
  };

 public:
  /// A count and not a lock, so a thread may have any number of them, in any order.
  using Use = std::unique_ptr<const PublishedRegion, EndUse>;

  /// How one transport serves the region.
  struct Description {
    Bytes details;
    bool staged = false;  ///< The transport cannot reach it, so it is served by packing.
    bool lent = false;    ///< See `Registration::is_lent`.
    std::optional<Error> refusal;
  };
  using Descriptions = std::map<std::string, Description, std::less<>>;

  PublishedRegion(RegionId id, const Memory& memory, Descriptions descriptions)
      : id_(id), memory_(memory), descriptions_(std::move(descriptions)) {}

  [[nodiscard]] RegionId id() const { return id_; }
  [[nodiscard]] const Memory& memory() const { return memory_; }
  [[nodiscard]] const Descriptions& descriptions() const { return descriptions_; }

  [[nodiscard]] bool may_be_lent() const;

  /// Keeps the memory from being freed while it is held. Throws VersionRevoked if it is too late.
  [[nodiscard]] Use hold() const;
  /// Tells `importer` when the region is withdrawn, so that it lets go of its mapping. If the
  /// region is `lent`, withdrawing waits for that, or else for the release of its `channels`.
  void add_importer(const std::shared_ptr<net::Connection>& importer, bool lent,
                    const ReleaseSignal& channels);

 private:
  friend class RegionTable;
  struct Importer {
    std::weak_ptr<net::Connection> connection;
    bool lent = false;
    ReleaseSignal channels;
  };

  void withdraw();

  RegionId id_;
  Memory memory_;
  Descriptions descriptions_;
  mutable std::atomic<std::int64_t> uses_ = 0;
  std::atomic<bool> withdrawn_ = false;
  mutable std::mutex unused_mutex_;
  mutable std::condition_variable unused_;
  std::mutex importers_mutex_;
  std::vector<Importer> importers_;
};

/// The memory that peers may name in their requests.
class RegionTable {
 public:
  void publish(std::shared_ptr<PublishedRegion> region);
  /// Returns once no request handler can touch the region's memory, and importers to whom it was
  /// lent have let go. One that takes too long is disconnected.
  void withdraw(RegionId id);
  /// Withdraws the regions that may be lent, while their importers can still be asked.
  void recall_loans();
  /// Whether `withdraw` may have to wait for a peer.
  [[nodiscard]] bool lends() const { return lends_; }
  /// Throws VersionRevoked for a region that is not, or no longer, published.
  [[nodiscard]] std::shared_ptr<PublishedRegion> find(RegionId id) const;
  [[nodiscard]] std::size_t size() const;

 private:
  mutable std::mutex mutex_;
  std::unordered_map<RegionId, std::shared_ptr<PublishedRegion>> regions_;
  std::atomic<bool> lends_ = false;
};

}  // namespace shardwire::transport
