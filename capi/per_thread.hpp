#pragma once

#include <array>
#include <cstddef>
#include <memory>

#include "core/immovable.hpp"

namespace shardwire::capi {

/// This thread's one `Value`. When thread_local objects are destroyed it is only emptied, since
/// atexit handlers and other destructors may call the library after that.
template <class Value>
Value& of_this_thread() {
  alignas(Value) thread_local std::array<std::byte, sizeof(Value)> room;
  thread_local auto* const value = std::construct_at(reinterpret_cast<Value*>(room.data()));
  struct Emptier : Immovable {
    ~Emptier() {
      std::destroy_at(value);
      std::construct_at(value);
    }
  };
  thread_local const Emptier emptier;
  return *value;
}

}  // namespace shardwire::capi
