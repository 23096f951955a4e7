#include "engine/read/place_cache.hpp"

#include <utility>

#include "net/rpc/message.hpp"

namespace shardwire::engine {

std::shared_ptr<const Bytes> PlaceCache::find(const Manifest& manifest) const {
  const std::lock_guard lock(mutex_);
  const auto known = known_.find(&manifest);
  // One that has expired was another manifest at the same address.
  return known != known_.end() && !known->second.manifest.expired() ? known->second.places : nullptr;
}

bool PlaceCache::has(const Manifest& manifest) const {
  return !manifest.places.empty() || find(manifest);
}

datapath::Requests::Request PlaceCache::request(std::shared_ptr<datapath::Peer> owner,
                                                const Manifest& manifest) {
  return {std::move(owner), wire::Verb::Places,
          net::encode(wire::PlacesRequestT{.manifest = manifest.id})};
}

bool PlaceCache::accept(const ManifestPtr& manifest, const net::Reply& reply) {
  auto answer = net::decode<wire::PlacesT>(reply.body());
  if (!answer.known) return false;
  const std::lock_guard lock(mutex_);
  if (known_.size() > 2 * size_after_pruning_) {
    std::erase_if(known_, [](const auto& entry) { return entry.second.manifest.expired(); });
    size_after_pruning_ = known_.size();
  }
  known_[manifest.get()] = {manifest, std::make_shared<const Bytes>(std::move(answer.places))};
  return true;
}

std::vector<Place> PlaceCache::of(const Manifest& manifest) const {
  return manifest.places.empty() ? decode_places(*find(manifest), manifest) : manifest.places;
}

}  // namespace shardwire::engine
