#include "verbs/devices/port_request.hpp"

#include <charconv>
#include <limits>
#include <vector>

#include "core/fail.hpp"

namespace shardwire::verbs {
namespace {

constexpr std::uint8_t kMaxServiceLevel = 15;
constexpr std::uint8_t kMaxQueuePairs = 16;
// An ACK timeout of 0 never ends, and nor do 7 retries on Soft-RoCE.
constexpr std::uint8_t kMaxAckTimeout = 31;
constexpr std::uint8_t kMaxRetries = 6;

std::vector<std::string_view> split_fields(std::string_view entry) {
  std::vector<std::string_view> fields;
  while (true) {
    const std::size_t colon = entry.find(':');
    fields.push_back(entry.substr(0, colon));
    if (colon == std::string_view::npos) return fields;
    entry.remove_prefix(colon + 1);
  }
}

template <class Number>
Number parse_number(std::string_view text, std::string_view meaning, Number least = 0,
                    Number most = std::numeric_limits<Number>::max()) {
  Number value = 0;
  const char* end = std::to_address(text.end());
  const auto [stop, error] = std::from_chars(std::to_address(text.begin()), end, value);
  if (error != std::errc() || stop != end || value < least || value > most) {
    invalid("the {} must be a number from {} to {}, not '{}'", meaning, least, most, text);
  }
  return value;
}

void apply_setting(std::string_view field, PortRequest& request) {
  const std::string_view value = field.substr(field.find('=') + 1);
  if (field.starts_with("tc=")) {
    request.traffic_class = parse_number<std::uint8_t>(value, "traffic class");
  } else if (field.starts_with("sl=")) {
    request.service_level = parse_number<std::uint8_t>(value, "service level", 0, kMaxServiceLevel);
  } else if (field.starts_with("pkey=")) {
    request.pkey_index = parse_number<std::uint16_t>(value, "partition key index");
  } else if (field.starts_with("qps=")) {
    request.queue_pairs =
        parse_number<std::uint8_t>(value, "number of queue pairs", 1, kMaxQueuePairs);
  } else if (field.starts_with("timeout=")) {
    request.ack_timeout = parse_number<std::uint8_t>(
        value, "timeout, which is N in 4.096 us x 2^N,", 1, kMaxAckTimeout);
  } else if (field.starts_with("retries=")) {
    request.retries = parse_number<std::uint8_t>(value, "number of retries", 0, kMaxRetries);
  } else {
    invalid("'{}' is not a setting", field);
  }
}

PortRequest parse_fields(const std::vector<std::string_view>& fields) {
  PortRequest request{.device = std::string(fields.front())};
  if (request.device.empty()) invalid("the name is missing");
  std::size_t next = 1;
  const auto positional = [&] {
    return next < fields.size() && fields[next].find('=') == std::string_view::npos;
  };
  if (positional()) request.port = parse_number<std::uint8_t>(fields[next++], "port", 1);
  if (positional()) request.gid_index = parse_number<std::uint8_t>(fields[next++], "GID index");
  for (; next < fields.size(); ++next) apply_setting(fields[next], request);
  return request;
}

}  // namespace

PortRequest parse_port_request(std::string_view entry) {
  try {
    return parse_fields(split_fields(entry));
  } catch (const Error& error) {
    invalid(
        "RDMA device '{}': {}; write NAME[:PORT[:GID_INDEX]][:tc=N][:sl=N][:pkey=INDEX][:qps=N]"
        "[:timeout=N][:retries=N]",
        entry, error.what());
  }
}

}  // namespace shardwire::verbs
