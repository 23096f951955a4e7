#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "datapath/peers/requests.hpp"
#include "engine/records/manifest.hpp"

namespace shardwire::engine {

/// Where the entries of shares lie. The registry does not say, so a reader asks those sources that
/// it reads from, once for each manifest. Any thread may call it.
class PlaceCache : Immovable {
 public:
  /// For so many of its buffers the places are known. An owner may have added more since.
  [[nodiscard]] std::size_t known_buffers(const Manifest& manifest) const;
  static datapath::Requests::Request request(std::shared_ptr<datapath::Peer> owner,
                                             const Manifest& manifest);
  /// Takes the reply to that, or throws its error. False if the owner no longer has the manifest.
  bool accept(const ManifestPtr& manifest, const net::Reply& reply);
  /// Those of the entries [first, end) in one buffer, which is known.
  [[nodiscard]] std::vector<Place> of(const Manifest& manifest, std::size_t buffer,
                                      std::size_t first, std::size_t end) const;

 private:
  /// As they came, which is a quarter of the size, with points from which they can be decoded.
  struct Encoded {
    Bytes bytes;
    std::vector<std::pair<ByteSpan, transport::PlaceCoder>> starts;
    std::size_t buffers = 0;
  };
  struct Known {
    std::weak_ptr<const Manifest> manifest;
    std::shared_ptr<const Encoded> places;
  };

  [[nodiscard]] std::shared_ptr<const Encoded> find(const Manifest& manifest) const;

  mutable std::mutex mutex_;
  std::unordered_map<const Manifest*, Known> known_;
  std::size_t size_after_pruning_ = 0;
};

}  // namespace shardwire::engine
