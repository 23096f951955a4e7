#pragma once

#include <sys/types.h>

#include <stop_token>

#include "endpoint/messages_generated.h"
#include "endpoint/stream/stream.hpp"
#include "endpoint/write_server.hpp"

namespace shardwire::endpoint {

/// Answers a queue's posts on this thread, until its stream ends or `closing` is stopped.
/// `sender` is 0 unless it is a process on this host.
void serve_queue(Stream& stream, pid_t sender, const messages::OpenQueueT& request,
                 WriteServer& write_server, Clock::duration spin,
                 const std::stop_token& closing) noexcept;

}  // namespace shardwire::endpoint
