#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <vector>

#include "engine/quantize/block_layout.hpp"
#include "engine/quantize/quantizer_group.hpp"
#include "engine/records/entry_lists.hpp"

namespace shardwire::engine {

/// What one rank quantises.
struct QuantizedShards {
  BlockLayout layout;
  std::vector<std::string> unmatched;   ///< Patterns that may be meant for another rank.
  std::shared_ptr<const KeyList> keys;  ///< All of this rank's, quantised or not.
};

/// Where the pieces of one block meet: each such block has a *slot* in a list of maxima.
struct Slots {
  struct Link {
    std::int64_t piece = 0;
    std::int64_t slot = 0;
  };

  std::vector<Link> links;
  std::int64_t shared = 0;  ///< The first so many mean the same on all ranks of the group.
  std::int64_t total = 0;   ///< The rest are for blocks whose pieces are all on this rank.
};

struct Agreement {
  Slots slots;
  std::size_t ranks = 1;  ///< In the group.
};

/// For a layout in which no block straddles ranks.
Slots local_slots(const BlockLayout& layout);

/// Collective: numbers the blocks that straddle any ranks of the group. A rank that brings a
/// failure needs no shards. A group of all the ranks also refuses a pattern that matches nothing.
Agreement agree_on_slots(const QuantizerGroup& group, const BlockFP8& settings,
                         const QuantizedShards* shards, const std::exception_ptr& failure);

[[noreturn]] void refuse_unmatched_quantized(const std::string& pattern,
                                             const std::vector<std::string>& keys);

}  // namespace shardwire::engine
