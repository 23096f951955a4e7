#pragma once

#include <charconv>
#include <optional>
#include <string_view>
#include <vector>

#include "core/text.hpp"

namespace shardwire::tools {

/// The trimmed pieces between any of `separators`. There is always at least one.
inline std::vector<std::string_view> split(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> pieces;
  while (true) {
    const std::size_t end = text.find_first_of(separators);
    pieces.push_back(trim(text.substr(0, end)));
    if (end == std::string_view::npos) return pieces;
    text.remove_prefix(end + 1);
  }
}

/// The inside of a Python tuple or list, whose brackets and last comma are optional.
inline std::string_view unbracket(std::string_view text) {
  text = trim(text);
  if ((text.starts_with('[') && text.ends_with(']')) ||
      (text.starts_with('(') && text.ends_with(')'))) {
    text = trim(text.substr(1, text.size() - 2));
  }
  if (text.ends_with(',')) text.remove_suffix(1);
  return text;
}

/// None unless all of `text` is one decimal number that fits.
template <class Number>
std::optional<Number> to_number(std::string_view text) {
  text = trim(text);
  const char* const begin = text.data();
  const char* const end = begin + text.size();
  Number number{};
  const auto [rest, error] = std::from_chars(begin, end, number);
  if (error != std::errc{} || rest != end) return std::nullopt;
  return number;
}

}  // namespace shardwire::tools
