#pragma once

#include <functional>
#include <thread>

namespace shardwire {

/// Starts a named thread that blocks asynchronous signals, so that the host's threads get them.
std::thread start_thread(const char* name, std::function<void()> body);

/// Joins the thread, unless it is this one: a callback may drop the last reference to its owner.
void join_or_detach(std::thread& thread);

/// The processors that this process may run on.
unsigned usable_processors();

}  // namespace shardwire
