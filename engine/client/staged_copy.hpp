#pragma once

#include <span>

#include "engine/memory/staged_parts.hpp"

// Copies between a subscription's live parts and the `StagedParts` that hold a whole copy of them.
namespace shardwire::engine {

/// Whether nearly all of the copy's bytes lie in the live parts as they are, uncast. Otherwise a
/// delta for the one cannot start from the other.
bool mirrors_live(const StagedParts& copy, std::span<const Part> live);
/// Makes the copy equal to those live parts that have its types, so that a delta can start from it.
void copy_from_live(const StagedParts& copy, std::span<const Part> live, net::Reactor& reactor);

/// Refuses live parts that the copy cannot be written to. Tells their framework of a write.
void begin_commit(const StagedParts& copy, std::span<const Part> live);
/// Writes the copy to the live parts, and gives those that are `staged` to `load`.
void copy_to_live(const StagedParts& copy, std::span<const Part> live, net::Reactor& reactor,
                  const StagedLoader& load);

}  // namespace shardwire::engine
