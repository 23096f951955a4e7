#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "datapath/peers/requests.hpp"
#include "engine/records/manifest.hpp"

namespace shardwire::engine {

/// Where the entries of shares lie. The registry does not say, so a reader asks those sources that
/// it reads from, once for each manifest. Any thread may call it.
class PlaceCache : Immovable {
 public:
  [[nodiscard]] bool has(const Manifest& manifest) const;
  static datapath::Requests::Request request(std::shared_ptr<datapath::Peer> owner,
                                             const Manifest& manifest);
  /// Takes the reply to that, or throws its error. False if the owner no longer has the manifest.
  bool accept(const ManifestPtr& manifest, const net::Reply& reply);
  /// As `Manifest::places`, for one that it `has`.
  [[nodiscard]] std::vector<Place> of(const Manifest& manifest) const;

 private:
  struct Known {
    std::weak_ptr<const Manifest> manifest;
    std::shared_ptr<const Bytes> places;  ///< As they came, which is a quarter of the size.
  };

  [[nodiscard]] std::shared_ptr<const Bytes> find(const Manifest& manifest) const;

  mutable std::mutex mutex_;
  std::unordered_map<const Manifest*, Known> known_;
  std::size_t size_after_pruning_ = 0;
};

}  // namespace shardwire::engine
