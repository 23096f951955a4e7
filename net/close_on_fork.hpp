#pragma once

#include <functional>
#include <mutex>

#include "core/file_descriptor.hpp"

namespace shardwire::net {

/// What `open` returns, or none, with errno set. A forked child does not keep it open, so that
/// connections end and ports come free when this process dies. It must not be released.
FileDescriptor open_closed_on_fork(const std::function<int()>& open);

/// While this is held, no thread forks, or opens or closes such a descriptor.
std::unique_lock<std::mutex> lock_closed_on_fork();

}  // namespace shardwire::net
