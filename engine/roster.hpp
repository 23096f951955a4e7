#pragma once

#include <string>

#include "engine/records_generated.h"
#include "registry/directory.hpp"
#include "shardwire/volume.hpp"

namespace shardwire::engine {

/// A share remembers the last pull of this many subscriptions, which may have closed since.
inline constexpr std::int64_t kPullsKept = 32768;

/// Enters a rank of share `name` in the run that it belongs to, and returns its first state.
record::MemberT join_run(registry::Directory& directory, const std::string& name,
                         const ShareOptions& options, const Deadline& deadline);

/// The record that holds a member's state.
registry::Record state_record(const std::string& name, const record::MemberT& state);

/// After a publish: if the run is complete, notes that earlier ones are over. False until then.
bool record_completion(registry::Directory& directory, const std::string& name,
                       const record::MemberT& state, const Deadline& deadline);

/// Erases the member's records. The last member to leave erases its roster and pulls too.
void leave_run(registry::Directory& directory, const std::string& name,
               const record::MemberT& state, const Deadline& deadline);

}  // namespace shardwire::engine
