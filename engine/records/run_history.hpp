#pragma once

#include <string>

#include "engine/records_generated.h"
#include "registry/directory.hpp"

namespace shardwire::engine {

/// A run that has all its ranks, and the revisions at which its first and last member published.
struct Completion {
  RunId run{};
  std::uint64_t began_at = 0;
  std::uint64_t completed_at = 0;
};

/// The record in a read of `record_keys::completed`, or a blank one.
record::CompletedT completed_in(const registry::RangeResult& read);

/// Whether the member's run was superseded while it was in it. The run's name may be in use again.
bool is_superseded(const record::CompletedT& completed, const record::MemberT& member);

/// Makes share `name` remember this. `last` is the latest read of `record_keys::completed`, if any.
void record_completed_run(registry::Directory& directory, const std::string& name,
                          const Completion& completion, registry::RangeResult last,
                          const Deadline& deadline);

}  // namespace shardwire::engine
