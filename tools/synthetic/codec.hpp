#pragma once

#include <istream>
#include <string>

#include "tools/synthetic/cluster.hpp"

// Jobs and facts as text, for a SyntheticVolumeJob, VolumeFacts or ClusterFacts. The facts make
// one line.
namespace shardwire::tools {

template <class Message>
std::string encode(Message message);

/// Throws InvalidArgument for text that `encode` did not write.
template <class Message>
Message decode(std::istream& in);

}  // namespace shardwire::tools
