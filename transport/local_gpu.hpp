#pragma once

#include <memory>
#include <string>

#include "net/rpc/message.hpp"
#include "transport/region_table.hpp"

// The part of the local transport that reads GPU memory, through CUDA IPC.
namespace shardwire::transport {

std::unique_ptr<Registration> register_local_gpu(const Memory& memory, Access access);

/// The owner's reply to a MapChunks request.
net::Message share_chunks(const Bytes& request, const RegionTable& table);

/// The memory is opened on each GPU that first reads it, over `connection`.
std::shared_ptr<RemoteMemory> import_local_gpu(const RegionDescription& region,
                                               wire::LocalRegionT details,
                                               std::shared_ptr<net::Connection> connection,
                                               std::string peer);

/// Runs a job from such memory into one GPU, as one kernel launch.
void copy_between_gpus(const Job& job);

}  // namespace shardwire::transport
