#pragma once

#include <cstdint>

#include "shardwire/error.hpp"

namespace shardwire::transport {

/// What a read tries first after a failure. Once that is used up, another source is tried.
/// Silence is no error, and has a path of its own: see `datapath::SourceFailure`.
enum class Recovery : std::uint8_t {
  Reconnect,       ///< The link broke. datapath/transfer/transfer.cpp makes a new one.
  OtherTransport,  ///< This transport cannot do it. `PeerBatch::bind` takes the next.
  OtherSource,     ///< The source cannot. engine/read/retry.hpp plans again with a replica.
  None,            ///< The call fails.
};

inline Recovery recovery_for(const Error& error) {
  switch (error.code()) {
    case ErrorCode::PeerLost:
      return Recovery::Reconnect;
    case ErrorCode::Unsupported:
    case ErrorCode::LimitExceeded:
    case ErrorCode::System:
      return Recovery::OtherTransport;
    case ErrorCode::VersionRevoked:
      return Recovery::OtherSource;
    default:
      return Recovery::None;
  }
}

inline bool is_transport_failure(const Error& error) {
  return recovery_for(error) == Recovery::OtherTransport;
}

}  // namespace shardwire::transport
