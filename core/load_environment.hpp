#pragma once

#include <mutex>
#include <span>
#include <vector>

#include "core/immovable.hpp"

namespace shardwire {

/// For a library that takes its settings from the environment as it loads or opens something.
/// While this lives, the environment has those of the settings that the user has not made.
class LoadEnvironment : Immovable {
 public:
  /// Each is a literal of the form NAME=VALUE.
  explicit LoadEnvironment(std::span<const char* const> settings);
  ~LoadEnvironment();

 private:
  std::unique_lock<std::mutex> only_one_;
  char** entries_ = nullptr;
  std::vector<char*> inherited_;
  std::vector<const char*> added_;
  char** original_ = nullptr;
};

}  // namespace shardwire
