#pragma once

namespace shardwire::tools {

/// From here on SIGINT and SIGTERM only ask for a stop, so that destructors run.
void catch_stop_signals();
bool stop_requested();
/// For long loops. Throws Cancelled.
void throw_if_stop_requested();
/// Sleeps until a stop is requested, and takes the request, so that the shutdown is not cut short.
void wait_for_stop();

}  // namespace shardwire::tools
