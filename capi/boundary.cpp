#include "capi/boundary.hpp"

#include <vector>

#include "core/text.hpp"

namespace shardwire::capi {
namespace {

static_assert(SHARDWIRE_VERIFY_FAILED == static_cast<int>(ErrorCode::VerifyFailed));

struct LastFailure {
  std::string message;
  bool partial = false;
};

LastFailure& last_failure() {
  thread_local LastFailure failure;
  return failure;
}

std::vector<std::string> split_names(const char* list) {
  std::vector<std::string> names;
  for (std::string_view rest = list != nullptr ? list : ""; !rest.empty();) {
    const std::string_view name = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(rest.size(), name.size() + 1));
    names.emplace_back(trim(name));
  }
  return names;
}

}  // namespace

shardwire_status record_failure() noexcept {
  try {
    const Error error = current_error();
    last_failure() = {error.what(), error.partial()};
    return static_cast<shardwire_status>(error.code());
  } catch (...) {
    // Short enough to need no allocation.
    last_failure() = {"out of memory", true};
    return SHARDWIRE_LIMIT_EXCEEDED;
  }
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

TransportOptions transport_options(const shardwire_options& options) {
  return {
      .transports = split_names(options.transports),
      .devices = split_names(options.devices),
      .token = options.token != nullptr ? options.token : "",
      .staging_bytes = options.staging_bytes != 0 ? options.staging_bytes : kDefaultStagingBytes,
      .require_gpu_direct = options.require_gpu_direct};
}

Method method_named(const char* name) {
  return name != nullptr ? parse_method(name) : Method::Auto;
}

Seconds timeout_of(const shardwire_call_options& options) {
  return options.timeout != 0 ? Seconds(options.timeout) : kDefaultTimeout;
}

CudaStreams streams_of(const shardwire_call_options& options) {
  const auto given = array_of(options.streams, options.stream_count, "streams");
  CudaStreams streams;
  streams.reserve(given.size());
  for (const auto& [device, handle] : given) streams.push_back({Device::cuda(device), handle});
  return streams;
}

void copy_text(std::string_view text, std::span<char> field) {
  field[text.copy(field.data(), field.size() - 1)] = '\0';
}

shardwire_report to_c(const Report& report) {
  shardwire_report result{.useful_bytes = report.useful_bytes,
                          .wire_bytes = report.wire_bytes,
                          .operations = report.operations,
                          .staging_bytes = report.staging_bytes,
                          .version = report.version,
                          .plan_seconds = report.plan_seconds.count(),
                          .transfer_seconds = report.transfer_seconds.count(),
                          .failovers = report.failovers};
  copy_text(report.transport, result.transport);
  copy_text(report.method, result.method);
  return result;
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

const char* shardwire_bytes_data(const shardwire_bytes* bytes) {
  return bytes != nullptr ? bytes->bytes.c_str() : "";
}

size_t shardwire_bytes_size(const shardwire_bytes* bytes) {
  return bytes != nullptr ? bytes->bytes.size() : 0;
}

void shardwire_bytes_destroy(shardwire_bytes* bytes) {
  delete bytes;
}
