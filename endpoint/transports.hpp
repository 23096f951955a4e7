#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

namespace shardwire::endpoint {

/// In the automatic order.
inline constexpr std::array<std::string_view, 3> kTransportNames = {"local", "verbs", "tcp"};

}  // namespace shardwire::endpoint
