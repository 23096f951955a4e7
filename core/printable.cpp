#include "core/printable.hpp"

#include <array>
#include <bit>
#include <optional>

#include <fmt/core.h>

namespace shardwire {
namespace {

struct Character {
  char32_t code;
  std::size_t length;
};

/// None if `text` does not start with UTF-8.
std::optional<Character> first_character(std::string_view text) {
  const auto byte = [&](std::size_t i) { return static_cast<unsigned char>(text[i]); };
  const auto length = static_cast<std::size_t>(std::countl_one(byte(0)));
  if (length == 0) return Character{byte(0), 1};
  if (length == 1 || length > 4 || length > text.size()) return std::nullopt;
  char32_t code = byte(0) & (0x7fU >> length);
  for (std::size_t i = 1; i < length; ++i) {
    if (std::countl_one(byte(i)) != 1) return std::nullopt;
    code = (code << 6U) | (byte(i) & 0x3fU);
  }
  constexpr std::array<char32_t, 5> kLowest = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  if (code < kLowest[length] || code > 0x10ffff || surrogate) return std::nullopt;
  return Character{code, length};
}

/// C0 and C1, the separators of lines and paragraphs, and the overrides of direction.
bool is_control_code(char32_t code) {
  return code < 0x20 || (code >= 0x7f && code <= 0x9f) || (code >= 0x2028 && code <= 0x202e) ||
         (code >= 0x2066 && code <= 0x2069);
}

template <class Predicate>
std::string spell_out(std::string_view text, std::string_view mark, Predicate is_plain) {
  std::string spelled;
  while (!text.empty()) {
    const std::optional<Character> character = first_character(text);
    const std::string_view bytes = text.substr(0, character ? character->length : 1);
    text.remove_prefix(bytes.size());
    if (character && is_plain(character->code)) {
      spelled += bytes;
    } else {
      for (const unsigned char byte : bytes) spelled += fmt::format("{}{:02x}", mark, byte);
    }
  }
  return spelled;
}

}  // namespace

std::string json_as_utf8(std::string_view json) {
  return spell_out(json, R"(\\x)", [](char32_t) { return true; });
}

std::string printable(std::string_view text, std::string_view kept) {
  return spell_out(text, R"(\x)", [&](char32_t code) {
    return !is_control_code(code) ||
           (code < 0x80 && kept.find(static_cast<char>(code)) != std::string_view::npos);
  });
}

}  // namespace shardwire
