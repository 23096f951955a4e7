#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <optional>
#include <string_view>
#include <utility>

#include "shardwire/error.hpp"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer calls it so.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size);

// In a target, any exception that `accepted` does not catch is a finding.
namespace shardwire::fuzz {

inline void require(bool holds, const char* property) {
  if (holds) return;
  std::fprintf(stderr, "It is not so that %s\n", property);
  std::abort();
}

/// What `parse` returns, or none if it refuses with an Error.
template <class Parse>
auto accepted(const Parse& parse) -> std::optional<decltype(parse())> {
  try {
    return parse();
  } catch (const Error& error) {
    require(error.code() != ErrorCode::System && *error.what() != '\0', "a refusal says why");
    return std::nullopt;
  }
}

inline std::string_view as_text(const std::uint8_t* data, std::size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

inline std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(text.size(), line.size() + 1));
  return line;
}

using Cases = std::map<std::string_view, void (*)(std::string_view)>;

/// The input's first line names the case that gets the rest. Returns what libFuzzer expects.
inline int run_case(const Cases& cases, std::string_view input) {
  constexpr int kNotWorthKeeping = -1;
  const auto found = cases.find(take_line(input));
  if (found == cases.end()) return kNotWorthKeeping;
  found->second(input);
  return 0;
}

}  // namespace shardwire::fuzz
