#pragma once

#include <string>

#include "registry/directory.hpp"
#include "shardwire/survey.hpp"

namespace shardwire::engine {

Survey survey(registry::Directory& directory, const std::string& prefix, bool with_keys,
              const Deadline& deadline);

}  // namespace shardwire::engine
