#pragma once

#include <cstdint>
#include <memory>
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

/// The enumerator's name, such as "KeyNotFound".
SHARDWIRE_API std::string_view to_string(ErrorCode code);

/// What a call throws when it fails. It has no subclasses: `code` tells the failures apart.
class SHARDWIRE_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message, bool partial = false)
      : std::runtime_error(message),
        text_(std::make_shared<std::string>(message)),
        code_(code),
        partial_(partial) {}
  // With no moves, one that was moved from keeps its text.
  Error(const Error&) = default;
  Error& operator=(const Error&) = default;
  ~Error() override = default;

  [[nodiscard]] const char* what() const noexcept override { return text_->c_str(); }
  [[nodiscard]] ErrorCode code() const noexcept { return code_; }
  /// Whether the destination may have been written to. It never changes after the throw.
  [[nodiscard]] bool partial() const noexcept { return partial_; }

 private:
  /// Copies pass between threads. The base counts those that share its own text where
  /// ThreadSanitizer cannot see it, so reading that one looks like a race.
  std::shared_ptr<const std::string> text_;
  ErrorCode code_;
  bool partial_;
};

}  // namespace shardwire
