#pragma once

#include <functional>
#include <initializer_list>
#include <string_view>

#include <gtest/gtest.h>

#include "shardwire/error.hpp"

namespace shardwire::test {

/// Whether `call` throws an Error with `code` whose message holds every one of `words`.
inline ::testing::AssertionResult fails_with(ErrorCode code,
                                             std::initializer_list<std::string_view> words,
                                             const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    const std::string_view message = error.what();
    if (error.code() != code) {
      return ::testing::AssertionFailure()
             << "threw " << to_string(error.code()) << ": " << message;
    }
    for (const std::string_view word : words) {
      if (message.find(word) == std::string_view::npos) {
        return ::testing::AssertionFailure() << "'" << word << "' is not in: " << message;
      }
    }
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "did not throw";
}

}  // namespace shardwire::test
