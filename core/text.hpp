#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "shardwire/slice.hpp"

namespace shardwire {

/// "[2, 3]".
std::string format_shape(const Shape& shape);
/// "512 B", "1.50 MiB".
std::string format_bytes(std::uint64_t bytes);
/// 16 hex digits.
std::string format_id(std::uint64_t id);
template <class Id>
  requires std::is_enum_v<Id>
std::string format_id(Id id) {
  return format_id(static_cast<std::uint64_t>(id));
}
/// Joins the first `most` items, and says how many more there are.
std::string join(const std::vector<std::string>& items, std::string_view separator,
                 std::size_t most = SIZE_MAX);
std::string lowercase(std::string_view text);
std::string_view trim(std::string_view text);

/// Rows as aligned columns, a line each. The first `text_columns` align left, the rest right.
std::string format_table(const std::vector<std::vector<std::string>>& rows,
                         std::size_t text_columns);

}  // namespace shardwire
