#pragma once

#include "capi/boundary.hpp"
#include "shardwire/client.hpp"

// A group's collectives in C, as the functions that C++ takes.
namespace shardwire::capi {

AllReduceMax to_all_reduce_max(const shardwire_group& group);
AsyncAllGather to_all_gather(const shardwire_group& group);

}  // namespace shardwire::capi
