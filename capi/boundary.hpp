#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/fail.hpp"
#include "shardwire/shardwire.h"

struct shardwire_bytes {
  std::string bytes;
};

// Turns C's arguments into C++'s, and exceptions into statuses.
namespace shardwire::capi {

/// Keeps the exception being handled as this thread's last failure.
shardwire_status record_failure() noexcept;

template <class Body>
shardwire_status guarded(const Body& body) noexcept {
  try {
    body();
    return SHARDWIRE_OK;
  } catch (...) {
    return record_failure();
  }
}

/// How many failures this thread has recorded.
std::uint64_t failure_count();
/// Throws `status`, with this thread's last message if it has failed more than `failures_before`.
[[noreturn]] void fail_callback(std::string_view name, int status, std::uint64_t failures_before);

/// Calls one of the caller's functions, and throws the status that it returns.
template <class... Parameters, class... Arguments>
void call_back(std::string_view name, shardwire_status (*callback)(Parameters...),
               Arguments... arguments) {
  const std::uint64_t failures_before = failure_count();
  // C may return any number, which an enum of C++ cannot hold.
  const auto status = std::bit_cast<int>(callback(arguments...));
  if (status != SHARDWIRE_OK) fail_callback(name, status, failures_before);
}

template <class Object>
Object& required(Object* pointer, std::string_view name) {
  if (pointer == nullptr) invalid("`{}` must not be NULL", name);
  return *pointer;
}

template <class Item>
std::span<const Item> array_of(const Item* items, std::size_t count, std::string_view name) {
  if (count == 0) return {};
  return {&required(items, name), count};
}

inline std::string required_text(const char* text, std::string_view name) {
  return &required(text, name);
}

inline std::string optional_text(const char* text) {
  return text != nullptr ? text : "";
}

/// Those before the first NULL.
std::vector<std::string> texts_of(const char* const* texts);
/// From names and values in turn, and then NULL.
std::map<std::string, std::string> pairs_of(const char* const* texts, std::string_view name);
/// Where `text` is among `choices`. NULL is the first.
std::size_t choice_of(const char* text, std::span<const char* const> choices,
                      std::string_view name);

inline std::string_view view_of(const void* data, std::size_t size, std::string_view name) {
  const auto bytes = array_of(static_cast<const char*>(data), size, name);
  return {bytes.begin(), bytes.end()};
}

/// The `struct_size` at `theirs`. Refuses one that was never set.
std::size_t checked_struct_size(const void* theirs);
/// Ignoring an option that the caller has set would be worse than failing.
void refuse_later_fields(std::span<const char> bytes);
/// Fields that the caller's release lacks stay zero, and those that ours lacks must be zero.
void read_struct(const void* theirs, void* ours, std::size_t our_size);

template <class Struct>
Struct read_struct(const Struct* theirs) {
  Struct ours{};
  if (theirs != nullptr) read_struct(theirs, &ours, sizeof ours);
  if constexpr (requires { ours.reserved; }) refuse_later_fields(ours.reserved);
  return ours;
}

/// A struct to fill in, or none. It is checked first, so that no work is done in vain.
template <class Struct>
class Output {
 public:
  explicit Output(Struct* theirs)
      : theirs_(theirs), size_(theirs != nullptr ? checked_struct_size(theirs) : 0) {}

  explicit operator bool() const { return theirs_ != nullptr; }

  void fill(Struct ours) const {
    if (theirs_ == nullptr) return;
    ours.struct_size = size_;
    std::memcpy(theirs_, &ours, std::min(size_, sizeof ours));
  }

 private:
  Struct* theirs_;
  std::size_t size_;
};

template <class Handle>
void close_object(Handle* handle) noexcept {
  if (handle != nullptr) guarded([&] { handle->object.close(); });
}

/// Closes what the handle stands for, even if other handles would keep it open.
template <class Handle>
void destroy(Handle* handle) noexcept {
  const std::unique_ptr<Handle> owned(handle);
  close_object(handle);
}

/// Cuts the text short if need be.
void copy_text(std::string_view text, std::span<char> field);

}  // namespace shardwire::capi
