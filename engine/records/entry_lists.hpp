#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "core/bytes.hpp"

// The two parts of a manifest that have an item for each entry. They are the same for most ranks of
// a run, so the registry stores them once, and a reader decodes them once.
namespace shardwire::engine {

/// The key of each entry, in order. A key with several shards comes several times.
struct KeyList {
  std::vector<std::string> keys;

  [[nodiscard]] Bytes encode() const;
  static KeyList decode(ByteSpan bytes);
};

/// Which of its manifest's forms each entry has.
struct FormList {
  std::vector<std::uint32_t> forms;
  std::uint32_t form_count = 0;  ///< Above all of those.
  /// In order, the entries that are the same memory as an earlier one, each with the first that is.
  std::vector<std::pair<std::uint32_t, std::uint32_t>> ties;

  /// The first entry that is the same memory, which may be `entry` itself.
  [[nodiscard]] std::uint32_t alias_of(std::uint32_t entry) const;

  [[nodiscard]] Bytes encode() const;
  static FormList decode(ByteSpan bytes);
};

}  // namespace shardwire::engine
