// How a delete reaches a writer that the registry does not list at the time. It leaves a tombstone:
// a durable record that the writer reads when it reconnects.
//
// A writer of records that others may delete is a holder. It has a durable record, which outlasts
// its session, and one that does not. So the registry shows who is away (disconnected), and
// tombstones are kept for them.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "registry/directory.hpp"

namespace shardwire::registry {

/// A tombstone's key is this, and then the prefix under which older records must not return.
inline constexpr std::string_view kTombstones = "~/";
/// Written with tombstones that are restored, or that a holder who is away needs. So nobody has to
/// watch every delete for those.
inline constexpr std::string_view kTombstonesRestored = "~restored";
/// There once a tombstone has been erased. A holder that the registry does not know may need it.
inline constexpr std::string_view kTombstonesPruned = "~.pruned";
/// The two records of a holder: each of these, and then its name.
inline constexpr std::string_view kHolders = "~.holder/";
inline constexpr std::string_view kPresentHolders = "~.present/";

/// Beyond this many tombstones, the holders that are away are forgotten. One that crashed with its
/// host is away for ever.
inline constexpr std::size_t kMostTombstones = 32'768;

struct Tombstone {
  std::uint64_t revision = 0;
  std::vector<Record> absent_holders;  ///< Their durable records.
};

/// Writers that are away will not bring back the records that they now have under `prefix`.
Tombstone forbid_return(Directory& directory, const std::string& prefix, const Deadline& deadline);

}  // namespace shardwire::registry
