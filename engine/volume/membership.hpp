#pragma once

#include <string>

#include "engine/records_generated.h"
#include "engine/volume/name_conflicts.hpp"
#include "registry/directory.hpp"
#include "shardwire/volume.hpp"

namespace shardwire::engine {

/// Enters a rank of share `name` in the run that it belongs to, and returns its first state.
record::MemberT join_run(VolumeCore& volume, const std::string& name, const ShareOptions& options,
                         NameConflicts& conflicts, const Deadline& deadline);

/// The record that holds a member's state.
registry::Record state_record(const std::string& name, const record::MemberT& state);

/// After a publish: if the run is complete, notes that earlier ones are over. False until then.
bool record_completion(registry::Directory& directory, const std::string& name,
                       const record::MemberT& state, const Deadline& deadline);

/// Erases the member's records. The last member to leave erases its membership and pulls too.
void leave_run(registry::Directory& directory, const std::string& name,
               const record::MemberT& state, const Deadline& deadline);

}  // namespace shardwire::engine
