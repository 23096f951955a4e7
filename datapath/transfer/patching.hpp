#pragma once

#include <span>

#include "datapath/transfer/step.hpp"

namespace shardwire::datapath {

/// Writes a delta's values to the step's destinations. Returns the digest of what those then hold,
/// taken as if it lay in a slot.
std::uint64_t patch(const Step& step, std::span<std::byte> delta);

/// For a step that was read whole, if its batch marks what it writes.
void mark_all(const Step& step);

}  // namespace shardwire::datapath
