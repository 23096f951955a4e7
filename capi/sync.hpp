#pragma once

#include <functional>
#include <optional>
#include <variant>

#include "capi/parts.hpp"

// What shares and subscriptions have in common.
namespace shardwire::capi {

using Provide = shardwire_status (*)(void*, shardwire_part_list*);

/// Fixed parts, or else a provider.
std::variant<std::vector<Part>, PartsProvider> parts_or_provider(const shardwire_part* parts,
                                                                 std::size_t count, Provide provide,
                                                                 void* context);
/// Empty if `parts_changed` is NULL.
std::function<bool()> to_parts_changed(bool (*parts_changed)(void*), void* context);

template <class Read>
shardwire_status read_version(std::uint64_t* version, bool* has_version, const Read& read) {
  return guarded([&] {
    std::uint64_t& number = required(version, "version");
    bool& found = required(has_version, "has_version");
    const std::optional<std::uint64_t> result = read();
    number = result.value_or(0);
    found = result.has_value();
  });
}

template <class Owner>
shardwire_status ask_serves(const Owner* owner, std::string_view name, const void* data,
                            std::size_t size, bool* serves) {
  return guarded([&] {
    bool& result = required(serves, "serves");
    const auto memory = array_of(static_cast<const std::byte*>(data), size, "data");
    result = required(owner, name).object.serves({&memory, 1});
  });
}

}  // namespace shardwire::capi
