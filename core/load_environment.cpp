#include "core/load_environment.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <string>
#include <string_view>
#include <utility>

namespace shardwire {
namespace {

std::string variable_of(std::string_view setting) {
  return std::string(setting.substr(0, setting.find('=')));
}

std::mutex& environment_mutex() {
  static std::mutex mutex;
  return mutex;
}

}  // namespace

// It swaps in a copy, since setenv could free the array under another thread's getenv.
LoadEnvironment::LoadEnvironment(std::span<const char* const> settings)
    : only_one_(environment_mutex()), entries_(*new std::vector<char*>) {
  // For the same reason, no copy is ever freed.
  static auto* const copies = new std::vector<std::vector<char*>*>;
  copies->push_back(&entries_);
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    entries_.push_back(*entry);
  }
  inherited_ = entries_;
  for (const char* setting : settings) {
    if (std::getenv(variable_of(setting).c_str()) != nullptr) continue;
    entries_.push_back(const_cast<char*>(setting));
    added_.push_back(setting);
  }
  entries_.push_back(nullptr);
  original_ = std::exchange(environ, entries_.data());
}

LoadEnvironment::~LoadEnvironment() {
  if (environ == entries_.data() &&
      std::equal(inherited_.begin(), inherited_.end(), entries_.begin())) {
    environ = original_;
    return;
  }
  // Another thread has changed the environment meanwhile, and its change must stay.
  for (const char* setting : added_) ::unsetenv(variable_of(setting).c_str());
}

}  // namespace shardwire
