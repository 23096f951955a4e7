#include "core/fail.hpp"

#include <new>
#include <system_error>

namespace shardwire {

std::string_view to_string(ErrorCode code) {
  switch (code) {
    case ErrorCode::InvalidArgument:
      return "InvalidArgument";
    case ErrorCode::KeyNotFound:
      return "KeyNotFound";
    case ErrorCode::Incomplete:
      return "Incomplete";
    case ErrorCode::Timeout:
      return "Timeout";
    case ErrorCode::PeerLost:
      return "PeerLost";
    case ErrorCode::VersionRevoked:
      return "VersionRevoked";
    case ErrorCode::AuthFailed:
      return "AuthFailed";
    case ErrorCode::Unsupported:
      return "Unsupported";
    case ErrorCode::LimitExceeded:
      return "LimitExceeded";
    case ErrorCode::Cancelled:
      return "Cancelled";
    case ErrorCode::VerifyFailed:
      return "VerifyFailed";
    case ErrorCode::System:
      break;
  }
  return "System";
}

std::string errno_text(int number) {
  if (number == EMFILE) return "too many open files; raise `ulimit -n`";
  return std::generic_category().message(number);
}

bool is_out_of_files(int number) {
  return number == EMFILE || number == ENFILE;
}

void fail_system(std::string_view action, int number) {
  const bool exhausted = is_out_of_files(number) || number == ENOMEM || number == ENOSPC;
  fail(exhausted ? ErrorCode::LimitExceeded : ErrorCode::System, "cannot {}: {}", action,
       errno_text(number));
}

Error in_context(std::string_view context, const Error& error) {
  return {error.code(), fmt::format("{}: {}", context, error.what()), error.partial()};
}

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {ErrorCode::LimitExceeded, "out of memory"};
  } catch (const std::exception& error) {
    return {ErrorCode::System, error.what()};
  } catch (...) {
    return {ErrorCode::System, "an exception of unknown type"};
  }
}

}  // namespace shardwire
