#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "engine/records/manifest.hpp"
#include "shardwire/volume.hpp"

namespace shardwire::engine {

inline constexpr std::string_view kScaleSuffix = "_scale_inv";

void check_settings(const BlockFP8& settings);

/// Whether `settings` choose this key. Refuses one that they name but that cannot be quantised.
bool is_chosen(const BlockFP8& settings, const std::string& key, const TensorType& type);

struct QuantizedKeys {
  std::vector<bool> chosen;  ///< For each part.
  /// The patterns that match none of the parts. They may be meant for another rank.
  std::vector<std::string> unmatched;
};

/// Applies `quantize`. `aliases` are those of the parts' views.
QuantizedKeys choose_quantized(const std::vector<Part>& parts,
                               const std::vector<std::size_t>& aliases,
                               const ShareOptions& options);

}  // namespace shardwire::engine
