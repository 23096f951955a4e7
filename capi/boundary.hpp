#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "core/fail.hpp"
#include "shardwire/device.hpp"
#include "shardwire/report.hpp"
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

TransportOptions transport_options(const shardwire_options& options);
Method method_named(const char* name);
Seconds timeout_of(const shardwire_call_options& options);
CudaStreams streams_of(const shardwire_call_options& options);
shardwire_report to_c(const Report& report);
/// Cuts the text short if need be.
void copy_text(std::string_view text, std::span<char> field);

}  // namespace shardwire::capi
