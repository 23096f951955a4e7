#pragma once

#include <cstdlib>
#include <initializer_list>
#include <string>
#include <string_view>

#include <gtest/gtest.h>

#include "tests/tools/command.hpp"

namespace shardwire::test {

/// Whether the command exited with `status`, printing only an error with every one of `words`.
inline ::testing::AssertionResult exits_with(int status,
                                             std::initializer_list<std::string_view> words,
                                             const CommandResult& result) {
  bool matches = result.status == status && result.out.empty();
  for (const std::string_view word : words) {
    matches = matches && result.err.find(word) != std::string::npos;
  }
  if (matches) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "status " << result.status << ", output '" << result.out
                                       << "', error '" << result.err << "'";
}

#ifdef SHARDWIRE_CUDA_DOUBLE
inline CommandResult run_on_gpu_double(const Arguments& arguments) {
  const char* before = std::getenv("LD_LIBRARY_PATH");
  const std::string path = before != nullptr ? before : "";
  ::setenv("LD_LIBRARY_PATH", (SHARDWIRE_CUDA_DOUBLE ":" + path).c_str(), 1);
  CommandResult result = run_command(arguments);
  ::setenv("LD_LIBRARY_PATH", path.c_str(), 1);
  return result;
}
#endif

}  // namespace shardwire::test
