#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "libfabric/nics.hpp"

namespace shardwire::libfabric {

/// The owner's half of the handshakes.
class Acceptor : Immovable {
 public:
  explicit Acceptor(Nics& nics) : nics_(&nics) {}

  transport::Accepted accept(const wire::OfferT& offer);

 private:
  class Reader;
  std::shared_ptr<Reader> reader_of(const wire::OfferT& offer);

  Nics* nics_;
  std::mutex mutex_;
  std::map<std::uint64_t, std::weak_ptr<Reader>> readers_;  ///< By channel.
};

}  // namespace shardwire::libfabric
