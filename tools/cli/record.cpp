#include "tools/cli/record.hpp"

#include <algorithm>
#include <charconv>
#include <cmath>

#include <boost/json/serialize.hpp>
#include <fmt/core.h>

#include "core/printable.hpp"
#include "core/text.hpp"
#include "tools/cli/console.hpp"

namespace shardwire::tools {
namespace {

/// The length of the string, the other value or the punctuation that `json` starts with.
std::size_t token_length(std::string_view json) {
  if (!json.starts_with('"'))
    return std::clamp<std::size_t>(json.find_first_of(",:[]{}"), 1, json.size());
  std::size_t end = 1;
  while (json[end] != '"') end += json[end] == '\\' ? 2 : 1;
  return end + 1;
}

/// Boost.JSON passes on bytes that are not UTF-8, and writes 1.5 as 1.5E0 and NaN as it is.
std::string to_text(const boost::json::value& value) {
  const std::string json = json_as_utf8(boost::json::serialize(value));
  std::string text;
  for (std::string_view rest = json; !rest.empty();) {
    const std::string_view token = rest.substr(0, token_length(rest));
    rest.remove_prefix(token.size());
    double number = NAN;
    if (token.find_first_not_of("-0123456789") == std::string_view::npos ||
        std::from_chars(token.begin(), token.end(), number).ptr != token.end()) {
      text += token;
    } else {
      text += std::isfinite(number) ? fmt::format("{:.6g}", number) : "null";
    }
  }
  return text;
}

std::string csv_cell(const boost::json::value& value) {
  std::string json = to_text(value);
  if (json == "null") return {};
  if (json.starts_with('"')) json = json.substr(1, json.size() - 2);
  if (json.find_first_of(",\"") == std::string::npos) return json;
  std::string cell = "\"";
  for (const char letter : json) cell.append(letter == '"' ? 2 : 1, letter);
  return cell + '"';
}

}  // namespace

Record& Record::add_traffic(const Traffic& traffic) {
  return add("transport", traffic.transport)
      .add("method", traffic.method)
      .add("useful_bytes", traffic.useful_bytes)
      .add("wire_bytes", traffic.wire_bytes)
      .add("operations", traffic.operations)
      .add("staging_bytes", traffic.staging_bytes);
}

std::string Record::text() const {
  return to_text(fields_);
}

std::string Record::csv_header() const {
  std::vector<std::string> names;
  for (const auto& field : fields_) names.push_back(csv_cell(field.key()));
  return join(names, ",") + '\n';
}

std::string Record::csv_row() const {
  std::vector<std::string> cells;
  for (const auto& field : fields_) cells.push_back(csv_cell(field.value()));
  return join(cells, ",") + '\n';
}

void Record::print() const {
  tools::print(text() + '\n');
}

}  // namespace shardwire::tools
