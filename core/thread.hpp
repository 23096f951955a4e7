#pragma once

#include <functional>
#include <thread>

namespace shardwire {

/// Starts a named thread that blocks asynchronous signals, so that the host's threads get them.
std::thread start_thread(const char* name, std::function<void()> body);

/// The processors that this process may run on.
unsigned usable_processors();

}  // namespace shardwire
