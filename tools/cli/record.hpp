#pragma once

#include <string>
#include <string_view>

#include <boost/json/value_from.hpp>

#include "shardwire/report.hpp"

namespace shardwire::tools {

/// A JSON object being written, with its fields in the order they were added.
class Record {
 public:
  /// For a command whose lines are of several kinds.
  static Record of_type(std::string_view type) { return Record().add("type", type); }

  template <class Value>
  Record& add(std::string_view name, const Value& value) {
    fields_[name] = boost::json::value_from(value);
    return *this;
  }
  /// The fields that `get`, `plan`, `bench` and `demo` have in common.
  Record& add_traffic(const Traffic& traffic);

  [[nodiscard]] std::string text() const;
  /// As one line of standard output.
  void print() const;
  /// The names and the values as lines of CSV. A list or an object is a cell of JSON.
  [[nodiscard]] std::string csv_header() const;
  [[nodiscard]] std::string csv_row() const;

 private:
  friend void tag_invoke(boost::json::value_from_tag, boost::json::value& out,
                         const Record& record) {
    out = record.fields_;
  }

  boost::json::object fields_;
};

}  // namespace shardwire::tools
