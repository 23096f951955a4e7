#include "capi/options.hpp"

#include "core/text.hpp"

namespace shardwire::capi {
namespace {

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

TransportOptions transport_options(const shardwire_options& options) {
  return {
      .transports = split_names(options.transports),
      .devices = split_names(options.devices),
      .token = optional_text(options.token),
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

std::optional<std::string_view> notification_of(const shardwire_call_options& options) {
  if (options.notify == nullptr && options.notify_size == 0) return {};
  return view_of(options.notify, options.notify_size, "notify");
}

ReadOptions read_options(const shardwire_call_options& options) {
  ReadOptions chosen{
      .timeout = timeout_of(options), .streams = streams_of(options), .verify = options.verify};
  if (options.progress != nullptr) {
    chosen.progress = [progress = options.progress, context = options.context](
                          std::uint64_t bytes, std::uint64_t total) {
      call_back("progress", progress, context, bytes, total);
    };
  }
  return chosen;
}

}  // namespace shardwire::capi
