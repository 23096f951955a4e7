#include "tools/cli/argument_values.hpp"

#include <cmath>

#include "core/fail.hpp"
#include "core/parsing.hpp"
#include "core/tensor/tensor.hpp"
#include "net/address.hpp"
#include "verbs/devices/port_request.hpp"

namespace shardwire::tools {

std::string parse_text(std::string_view text) {
  if (text.empty()) invalid("the value is empty");
  return std::string(text);
}

std::string parse_output(std::string_view text) {
  if (text == "-") invalid("standard output carries the report; give a file or a named pipe");
  return parse_text(text);
}

std::vector<std::string> parse_list(std::string_view text) {
  std::vector<std::string> items;
  for (const std::string_view item : split(text, ",")) {
    if (item.empty()) invalid("the list '{}' has an empty entry", text);
    items.emplace_back(item);
  }
  return items;
}

std::string parse_address(std::string_view text) {
  net::HostPort::parse(text);
  return std::string(text);
}

std::vector<std::string> parse_devices(std::string_view text) {
  std::vector<std::string> entries = parse_list(text);
  for (const std::string& entry : entries) verbs::parse_port_request(entry);
  return entries;
}

std::int64_t parse_index(std::string_view text) {
  const auto index = to_number<std::int64_t>(text);
  if (!index || *index < 0) invalid("expected a whole number from 0 up, not '{}'", text);
  return *index;
}

std::int64_t parse_count(std::string_view text) {
  constexpr std::int64_t kMost = 1 << 20;
  const auto count = to_number<std::int64_t>(text);
  if (!count || *count < 1 || *count > kMost) {
    invalid("expected a whole number from 1 to {}, not '{}'", kMost, text);
  }
  return *count;
}

std::uint64_t parse_version(std::string_view text) {
  const auto version = to_number<std::uint64_t>(text);
  if (!version) invalid("expected an unsigned 64-bit number, not '{}'", text);
  return *version;
}

Seconds parse_seconds(std::string_view text) {
  const auto seconds = to_number<double>(text);
  if (!seconds || std::isnan(*seconds) || *seconds <= 0) {
    invalid("expected a number of seconds above 0, such as 2.5, not '{}'", text);
  }
  return Seconds(*seconds);
}

Shape parse_shape(std::string_view text) {
  const std::optional<Shape> shape = to_shape(text);
  if (!shape) invalid("expected sizes of plain digits, such as 2048x768, not '{}'", text);
  count_elements(*shape);
  return *shape;
}

std::optional<DType> parse_packed_values(std::string_view text) {
  const std::string name = lowercase(trim(text));
  if (name == "f4" || name == "fp4") return DType::Float4E2M1FnX2;
  if (name == "f6_e2m3" || name == "fp6_e2m3") return DType::Float6E2M3FnX4;
  if (name == "f6_e3m2" || name == "fp6_e3m2") return DType::Float6E3M2FnX4;
  return std::nullopt;
}

}  // namespace shardwire::tools
