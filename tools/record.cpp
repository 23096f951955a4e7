#include "tools/record.hpp"

#include <cmath>

#include <boost/json/serialize.hpp>
#include <fmt/core.h>

#include "tools/console.hpp"

namespace shardwire::tools {

Record& Record::add_traffic(const Traffic& traffic) {
  return add("transport", traffic.transport)
      .add("method", traffic.method)
      .add("useful_bytes", traffic.useful_bytes)
      .add("wire_bytes", traffic.wire_bytes)
      .add("operations", traffic.operations)
      .add("staging_bytes", traffic.staging_bytes);
}

void Record::print() const {
  tools::print(text() + '\n');
}

std::string Record::encode(std::string_view text) {
  return boost::json::serialize(boost::json::string_view(text));
}

std::string Record::encode(double number) {
  return std::isfinite(number) ? fmt::format("{:.6g}", number) : "null";
}

}  // namespace shardwire::tools
