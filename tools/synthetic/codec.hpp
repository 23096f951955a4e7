#pragma once

#include <string>
#include <string_view>

#include "tools/synthetic/cluster.hpp"

// A SyntheticVolumeJob, VolumeFacts or ClusterFacts as one line of JSON.
namespace shardwire::tools {

template <class Message>
std::string encode(const Message& message);

/// Throws InvalidArgument for text that `encode` did not write.
template <class Message>
Message decode(std::string_view text);

}  // namespace shardwire::tools
