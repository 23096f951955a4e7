#include "engine/read/place_cache.hpp"

#include <utility>

#include "net/rpc/message.hpp"

namespace shardwire::engine {
namespace {

constexpr std::size_t kPlacesBetweenStarts = 256;

}  // namespace

std::shared_ptr<const PlaceCache::Encoded> PlaceCache::find(const Manifest& manifest) const {
  const std::lock_guard lock(mutex_);
  const auto known = known_.find(&manifest);
  // One that has expired was another manifest at the same address.
  return known != known_.end() && !known->second.manifest.expired() ? known->second.places
                                                                    : nullptr;
}

std::size_t PlaceCache::known_buffers(const Manifest& manifest) const {
  if (!manifest.places.empty()) return manifest.buffers;
  const auto encoded = find(manifest);
  return encoded ? encoded->buffers : 0;
}

datapath::Requests::Request PlaceCache::request(std::shared_ptr<datapath::Peer> owner,
                                                const Manifest& manifest) {
  return {std::move(owner), wire::Verb::Places,
          net::encode(wire::PlacesRequestT{.manifest = manifest.id})};
}

bool PlaceCache::accept(const ManifestPtr& manifest, const net::Reply& reply) {
  auto answer = net::decode<wire::PlacesT>(reply.body());
  if (!answer.known) return false;
  const auto encoded = std::make_shared<Encoded>(Encoded{std::move(answer.places)});
  transport::PlaceCoder coder;
  ByteSpan rest = encoded->bytes;
  for (std::size_t i = 0; encoded->buffers < manifest->buffers && (i == 0 || !rest.empty());) {
    for (++encoded->buffers; i < encoded->buffers * manifest->size(); ++i) {
      if (i % kPlacesBetweenStarts == 0) encoded->starts.emplace_back(rest, coder);
      coder.take(rest);
    }
  }
  const std::lock_guard lock(mutex_);
  if (known_.size() > 2 * size_after_pruning_) {
    std::erase_if(known_, [](const auto& entry) { return entry.second.manifest.expired(); });
    size_after_pruning_ = known_.size();
  }
  // An answer may overtake a later one.
  Known& known = known_[manifest.get()];
  if (known.manifest.expired() || known.places->buffers < encoded->buffers)
    known = {manifest, encoded};
  return true;
}

std::vector<Place> PlaceCache::of(const Manifest& manifest, std::size_t buffer, std::size_t first,
                                  std::size_t end) const {
  const std::size_t start = (buffer * manifest.size()) + first;
  if (!manifest.places.empty()) {
    const auto some = std::span(manifest.places).subspan(start, end - first);
    return {some.begin(), some.end()};
  }
  const auto encoded = find(manifest);
  auto [rest, coder] = encoded->starts[start / kPlacesBetweenStarts];
  for (std::size_t i = 0; i < start % kPlacesBetweenStarts; ++i) coder.take(rest);
  std::vector<Place> places(end - first);
  for (Place& place : places) place = coder.take(rest);
  return places;
}

}  // namespace shardwire::engine
