// Says in full what a version lacks, where a read's error names only the first few things.
#pragma once

#include <string>
#include <vector>

#include "engine/records/share_view.hpp"

namespace shardwire::engine {

/// `members` are all those of one run of the share. The run's name is left out.
RunInfo describe_run(const ShareView& share, std::vector<Member> members);

/// For each version of a key that is newer than the one that can be read. `puts` are newest first.
std::vector<Gap> gaps_of_puts(const std::string& key, const std::vector<ManifestPtr>& puts);

}  // namespace shardwire::engine
