#include "capi/boundary.hpp"

#include <vector>

#include "capi/per_thread.hpp"
#include "core/text.hpp"

namespace shardwire::capi {
namespace {

static_assert(SHARDWIRE_VERIFY_FAILED == static_cast<int>(ErrorCode::VerifyFailed));

struct LastFailure {
  std::string message;
  bool partial = false;
  std::uint64_t count = 0;
};

LastFailure& last_failure() {
  return of_this_thread<LastFailure>();
}

/// What a caller's status becomes if it is none of our failures.
ErrorCode code_of(int status) {
  const bool is_known = status > SHARDWIRE_OK && status <= SHARDWIRE_VERIFY_FAILED;
  return is_known ? static_cast<ErrorCode>(status) : ErrorCode::System;
}

}  // namespace

shardwire_status record_failure() noexcept {
  const std::uint64_t count = failure_count() + 1;
  try {
    const Error error = current_error();
    last_failure() = {error.what(), error.partial(), count};
    return static_cast<shardwire_status>(error.code());
  } catch (...) {
    // Short enough to need no allocation.
    last_failure() = {"out of memory", true, count};
    return SHARDWIRE_LIMIT_EXCEEDED;
  }
}

std::uint64_t failure_count() {
  return last_failure().count;
}

void fail_callback(std::string_view name, int status, std::uint64_t failures_before) {
  if (failure_count() == failures_before) {
    fail(code_of(status), "`{}` returned the status {}", name, status);
  }
  fail(code_of(status), "`{}` failed: {}", name, last_failure().message);
}

std::vector<std::string> texts_of(const char* const* texts) {
  std::vector<std::string> all;
  for (; texts != nullptr && *texts != nullptr; ++texts) all.emplace_back(*texts);
  return all;
}

std::map<std::string, std::string> pairs_of(const char* const* texts, std::string_view name) {
  std::map<std::string, std::string> pairs;
  for (; texts != nullptr && texts[0] != nullptr; texts += 2) {
    if (texts[1] == nullptr) invalid("the {} '{}' has no value", name, texts[0]);
    pairs[texts[0]] = texts[1];
  }
  return pairs;
}

std::size_t choice_of(const char* text, std::span<const char* const> choices,
                      std::string_view name) {
  if (text == nullptr) return 0;
  const auto found = std::ranges::find(choices, std::string_view(text));
  if (found == choices.end()) {
    invalid("`{}` is '{}'; use one of: {}", name, text,
            join({choices.begin(), choices.end()}, ", "));
  }
  return found - choices.begin();
}

std::size_t checked_struct_size(const void* theirs) {
  constexpr std::size_t kLargestStruct = 4096;
  const std::size_t size = *static_cast<const std::size_t*>(theirs);
  if (size < sizeof size || size > kLargestStruct || size % alignof(std::size_t) != 0) {
    invalid("a `struct_size` is {}; set it to the sizeof its struct", size);
  }
  return size;
}

void refuse_later_fields(std::span<const char> bytes) {
  if (std::ranges::any_of(bytes, [](char byte) { return byte != 0; })) {
    fail(ErrorCode::Unsupported, "a struct sets a field of a later release; upgrade the library");
  }
}

void read_struct(const void* theirs, void* ours, std::size_t our_size) {
  const std::span bytes(static_cast<const char*>(theirs), checked_struct_size(theirs));
  const std::size_t known = std::min(our_size, bytes.size());
  refuse_later_fields(bytes.subspan(known));
  std::memcpy(ours, theirs, known);
}

void copy_text(std::string_view text, std::span<char> field) {
  field[text.copy(field.data(), field.size() - 1)] = '\0';
}

}  // namespace shardwire::capi

const char* shardwire_version() {
  return SHARDWIRE_VERSION;
}

const char* shardwire_error_message() {
  return shardwire::capi::last_failure().message.c_str();
}

bool shardwire_error_partial() {
  return shardwire::capi::last_failure().partial;
}

const char* shardwire_status_name(int status) {
  if (status == SHARDWIRE_OK) return "OK";
  if (status < 0 || status > SHARDWIRE_VERIFY_FAILED) return "Unknown";
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the names are literals.
  return to_string(static_cast<shardwire::ErrorCode>(status)).data();
}

shardwire_status shardwire_fail(int status, const char* message) {
  namespace capi = shardwire::capi;
  return capi::guarded(
      [&] { throw shardwire::Error(capi::code_of(status), capi::optional_text(message)); });
}

const char* shardwire_bytes_data(const shardwire_bytes* bytes) {
  return bytes != nullptr ? bytes->bytes.c_str() : "";
}

size_t shardwire_bytes_size(const shardwire_bytes* bytes) {
  return bytes != nullptr ? bytes->bytes.size() : 0;
}

void shardwire_bytes_destroy(shardwire_bytes* bytes) {
  delete bytes;
}
