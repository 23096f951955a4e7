#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardwire/export.h"
#include "shardwire/options.hpp"

namespace shardwire {

/// Tensor data alone: packet headers, control messages and version checks are left out.
struct Traffic {
  std::string transport;  ///< Several are joined by '+'; "none" if no byte had to move.
  std::string method;     ///< Likewise.
  std::uint64_t useful_bytes = 0;
  std::uint64_t wire_bytes = 0;
  std::uint64_t operations = 0;     ///< Work requests, TCP requests or memory copies.
  std::uint64_t staging_bytes = 0;  ///< The most staging memory held at once, at both ends.
  /// This process's RDMA ports that carried it, as in "mlx5_0:1+mlx5_1:1". Empty if none is known.
  std::string nics{};
  std::string peer_nics{};  ///< Likewise, at the other end.
};

/// The traffic from one volume by one transport and one method.
struct SourceTraffic : Traffic {
  std::string source;  ///< The volume's address.
  Seconds seconds{};   ///< Until the volume had sent all its bytes, in this way and in others.
};

/// What one read or write moved, between whom, and where its time went.
struct Report : Traffic {
  std::uint64_t version = 0;   ///< The highest, if a batch read keys of several versions.
  Seconds wait_seconds{};      ///< Of a pull: waiting for its version, and for its group.
  Seconds plan_seconds{};      ///< Planning, connecting and registering.
  Seconds transfer_seconds{};  ///< From the first read to the version check.
  std::vector<SourceTraffic> sources;
  std::vector<std::string> missing_keys;  ///< Left untouched by a subscription that is not strict.
  std::uint64_t failovers = 0;            ///< How often a replica took over from a source mid-read.
  /// Of a pull: the keys that are published, and that this subscription does not read.
  std::vector<std::string> unread_keys;
  /// Of a pull: the id of the run that published the version, as in `RunInfo`.
  std::string run;
  /// Rises whenever ranks of a run start anew, after which its versions may be used again.
  std::uint64_t run_revision = 0;
  /// Of a pull: the useful bytes that went through its buffer, to be cast, rearranged or loaded.
  std::uint64_t staged_bytes = 0;
  std::string slowest_source;  ///< The one that took longest. Empty if no byte had to move.
  double slowest_bytes_per_second = 0;  ///< Its wire bytes over that time.
};

/// A table with a row for each entry of `report.sources`, the totals, and the slowest source.
SHARDWIRE_API std::string explain(const Report& report);

}  // namespace shardwire
