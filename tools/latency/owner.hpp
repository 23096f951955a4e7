#pragma once

#include <cstdint>
#include <string>

#include "shardwire/endpoint.hpp"
#include "tools/cli/child_process.hpp"

namespace shardwire::tools::latency {

/// The hidden subcommand that runs `run_owner`.
inline constexpr const char* kOwnerCommand = "latency-owner";

/// A process with one writable region, which drops the notifications that it gets.
class Owner {
 public:
  Owner(const EndpointOptions& options, std::int64_t bytes);

  [[nodiscard]] const std::string& descriptor() const { return descriptor_; }

 private:
  ChildProcess process_{kOwnerCommand};
  std::string descriptor_;
};

/// That process's side. It never returns, unless it fails.
void run_owner();

}  // namespace shardwire::tools::latency
