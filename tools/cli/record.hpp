#pragma once

#include <concepts>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardwire/report.hpp"

namespace shardwire::tools {

/// A JSON object being written, with its fields in the order they were added.
class Record {
 public:
  /// For a command whose lines are of several kinds.
  static Record of_type(std::string_view type) { return Record().add("type", type); }

  template <class Value>
  Record& add(std::string_view name, const Value& value) {
    fields_.emplace_back(name, encode(value));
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
  static std::string encode(std::string_view text);
  static std::string encode(double number);
  static std::string encode(const Record& record) { return record.text(); }

  template <std::integral Integer>
  static std::string encode(Integer number) {
    if constexpr (std::same_as<Integer, bool>) {
      return number ? "true" : "false";
    } else {
      return std::to_string(number);
    }
  }

  template <class Value>
  static std::string encode(const std::optional<Value>& value) {
    return value ? encode(*value) : "null";
  }

  template <class Item>
  static std::string encode(const std::vector<Item>& items) {
    std::string list = "[";
    for (const Item& item : items) {
      if (list.size() > 1) list += ',';
      list += encode(item);
    }
    return list + ']';
  }

  std::vector<std::pair<std::string, std::string>> fields_;  ///< Names, and values as JSON.
};

}  // namespace shardwire::tools
