#pragma once

#include <cerrno>
#include <exception>
#include <string_view>
#include <utility>

#include <fmt/core.h>

#include "shardwire/error.hpp"

namespace shardwire {

template <class... Args>
Error make_error(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  return {code, fmt::format(format, std::forward<Args>(args)...)};
}

template <class... Args>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Args...> format, Args&&... args) {
  throw make_error(code, format, std::forward<Args>(args)...);
}

template <class... Args>
[[noreturn]] void invalid(fmt::format_string<Args...> format, Args&&... args) {
  throw make_error(ErrorCode::InvalidArgument, format, std::forward<Args>(args)...);
}

std::string errno_text(int number);

/// Whether a call failed for lack of descriptors, and so says nothing of the file or the peer.
bool is_out_of_files(int number = errno);

/// Throws "cannot <action>: <reason>", as LimitExceeded where a resource has run out.
[[noreturn]] void fail_system(std::string_view action, int number = errno);

/// The same error, as "<context>: <message>".
Error in_context(std::string_view context, const Error& error);

/// The exception being handled, as an Error.
Error current_error();

/// Runs `step`, and returns what it throws.
template <class Step>
std::exception_ptr attempt(const Step& step) {
  try {
    step();
  } catch (...) {
    return std::current_exception();
  }
  return nullptr;
}

}  // namespace shardwire
