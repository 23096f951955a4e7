#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "shardwire/export.h"

namespace shardwire {

/// The numbers travel between processes and never change.
enum class ErrorCode : std::uint8_t {
  InvalidArgument = 1,
  KeyNotFound = 2,
  Incomplete = 3,  ///< The key exists, but its shards leave a gap.
  Timeout = 4,
  PeerLost = 5,
  VersionRevoked = 6,  ///< The owner took the memory back during the read.
  AuthFailed = 7,
  Unsupported = 8,
  LimitExceeded = 9,
  Cancelled = 10,
  System = 11,        ///< The operating system or a device refused something.
  VerifyFailed = 12,  ///< The bytes are not those that were published.
};

SHARDWIRE_API std::string_view to_string(ErrorCode code);

class SHARDWIRE_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message, bool partial = false)
      : std::runtime_error(message), code_(code), partial_(partial) {}

  [[nodiscard]] ErrorCode code() const noexcept { return code_; }
  /// Whether the destination may have been written to. It never changes after the throw.
  [[nodiscard]] bool partial() const noexcept { return partial_; }

 private:
  ErrorCode code_;
  bool partial_;
};

}  // namespace shardwire
