#include "tools/cli/record.hpp"

#include <cmath>

#include <boost/json/serialize.hpp>
#include <fmt/core.h>

#include "core/printable.hpp"
#include "core/text.hpp"
#include "tools/cli/console.hpp"

namespace shardwire::tools {
namespace {

std::string csv_cell(std::string_view json) {
  if (json == "null") return {};
  if (json.starts_with('"')) json = json.substr(1, json.size() - 2);
  if (json.find_first_of(",\"") == std::string_view::npos) return std::string(json);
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
  std::string object = "{";
  for (const auto& [name, value] : fields_) {
    if (object.size() > 1) object += ',';
    object += encode(name) + ':' + value;
  }
  return object + '}';
}

std::string Record::csv_header() const {
  std::vector<std::string> names;
  names.reserve(fields_.size());
  for (const auto& [name, value] : fields_) names.push_back(csv_cell(encode(name)));
  return join(names, ",") + '\n';
}

std::string Record::csv_row() const {
  std::vector<std::string> cells;
  cells.reserve(fields_.size());
  for (const auto& [name, value] : fields_) cells.push_back(csv_cell(value));
  return join(cells, ",") + '\n';
}

void Record::print() const {
  tools::print(text() + '\n');
}

std::string Record::encode(std::string_view text) {
  const std::string valid = as_utf8(text);
  return boost::json::serialize(boost::json::string_view(valid));
}

std::string Record::encode(double number) {
  return std::isfinite(number) ? fmt::format("{:.6g}", number) : "null";
}

}  // namespace shardwire::tools
