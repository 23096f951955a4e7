#include "net/auth/token_text.hpp"

#include <algorithm>
#include <filesystem>
#include <optional>
#include <string_view>
#include <utility>

#include "core/text.hpp"

namespace shardwire::net {
namespace {

constexpr std::string_view kUtf8Mark = "\xef\xbb\xbf";
constexpr std::string_view kLittleEndianMark = "\xff\xfe";
constexpr std::string_view kBigEndianMark = "\xfe\xff";

bool is_ascii_text(char32_t letter) {
  return (letter >= ' ' && letter <= '~') || letter == '\t' || letter == '\r' || letter == '\n';
}

bool has_wide_mark(std::string_view bytes) {
  return bytes.starts_with(kLittleEndianMark) || bytes.starts_with(kBigEndianMark);
}

/// ASCII in UTF-16 or UTF-32, also after a shell's `$(cat FILE)` has dropped the NULs.
std::optional<std::string> from_wide_ascii(std::string bytes) {
  std::erase(bytes, '\0');
  if (!has_wide_mark(bytes)) return {};
  bytes.erase(0, 2);
  const auto is_text = [](unsigned char byte) { return is_ascii_text(byte); };
  return std::ranges::all_of(bytes, is_text) ? std::optional(bytes) : std::nullopt;
}

std::optional<std::string> from_utf16(std::string_view bytes) {
  if (!has_wide_mark(bytes) || bytes.size() % 2 != 0) return {};
  const std::size_t low = bytes.starts_with(kLittleEndianMark) ? 0 : 1;
  std::u16string units;
  for (std::size_t at = 2; at < bytes.size(); at += 2) {
    units.push_back(static_cast<unsigned char>(bytes[at + low]) |
                    (static_cast<unsigned char>(bytes[at + 1 - low]) << 8U));
  }
  // Random bytes may begin like a mark, and are often valid. Text has ASCII too, if only a CRLF.
  const auto is_control = [](char16_t unit) { return unit < 0xa0 && !is_ascii_text(unit); };
  if (std::ranges::count_if(units, is_ascii_text) < 2 || std::ranges::any_of(units, is_control)) {
    return {};
  }
  try {
    return std::filesystem::path(units).string();  // The standard library's way to UTF-8.
  } catch (const std::filesystem::filesystem_error&) {
    return {};
  }
}

std::string without_one_mark(const std::string& saved) {
  if (saved.starts_with(kUtf8Mark)) return saved.substr(kUtf8Mark.size());
  if (auto text = from_wide_ascii(saved)) return *std::move(text);
  return from_utf16(saved).value_or(saved);
}

}  // namespace

// Until nothing changes, since a clean token is passed on, and cleaned again where it arrives.
std::string clean_token(std::string saved) {
  for (std::string before; before != saved;) {
    before = std::exchange(saved, std::string(trim(without_one_mark(saved))));
  }
  return saved;
}

}  // namespace shardwire::net
