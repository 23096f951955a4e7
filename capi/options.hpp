#pragma once

#include "capi/boundary.hpp"
#include "shardwire/client.hpp"

// C's options of objects and calls, as C++'s.
namespace shardwire::capi {

TransportOptions transport_options(const shardwire_options& options);
Method method_named(const char* name);
Seconds timeout_of(const shardwire_call_options& options);
CudaStreams streams_of(const shardwire_call_options& options);
std::optional<std::string_view> notification_of(const shardwire_call_options& options);
ReadOptions read_options(const shardwire_call_options& options);

}  // namespace shardwire::capi
