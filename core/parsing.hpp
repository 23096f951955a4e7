#pragma once

#include <charconv>
#include <optional>
#include <string_view>
#include <vector>

#include "core/text.hpp"

// The pieces of what people type. Spaces around a piece never count.
namespace shardwire {

/// The pieces between any of `separators`. There is always at least one.
std::vector<std::string_view> split(std::string_view text, std::string_view separators);

/// The inside of a Python tuple or list, whose brackets and last comma are optional.
std::string_view unbracket(std::string_view text);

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

/// From "2048x768", or as Python prints a shape: "(2048, 768)", "torch.Size([2048, 768])". None for
/// a comma that seems to group thousands, as in "2,048" or "50,257x768".
std::optional<Shape> to_shape(std::string_view text);

}  // namespace shardwire
