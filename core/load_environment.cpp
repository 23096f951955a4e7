#include "core/load_environment.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <list>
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

/// Another thread's getenv may still be reading a copy, so none is freed. An equal one is reused.
char** keep(std::vector<char*> entries) {
  static auto* const copies = new std::list<std::vector<char*>>;
  const auto equal = std::ranges::find(*copies, entries);
  return (equal != copies->end() ? *equal : copies->emplace_back(std::move(entries))).data();
}

}  // namespace

// It swaps in a copy, since setenv could free the array under another thread's getenv.
LoadEnvironment::LoadEnvironment(std::span<const char* const> settings)
    : only_one_(environment_mutex()) {
  std::vector<char*> entries;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    entries.push_back(*entry);
  }
  inherited_ = entries;
  for (const char* setting : settings) {
    if (std::getenv(variable_of(setting).c_str()) != nullptr) continue;
    entries.push_back(const_cast<char*>(setting));
    added_.push_back(setting);
  }
  entries.push_back(nullptr);
  entries_ = keep(std::move(entries));
  original_ = std::exchange(environ, entries_);
}

LoadEnvironment::~LoadEnvironment() {
  if (environ == entries_ && std::equal(inherited_.begin(), inherited_.end(), entries_)) {
    environ = original_;
    return;
  }
  // Another thread has changed the environment meanwhile, and its change must stay.
  for (const char* setting : added_) ::unsetenv(variable_of(setting).c_str());
}

}  // namespace shardwire
