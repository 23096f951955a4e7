shardwire_module(endpoint
  SOURCES assisted_write.cpp batch_core.cpp descriptor.cpp endpoint.cpp notification_queue.cpp
          plan.cpp region_core.cpp write_items.cpp write_server.cpp
  SCHEMAS messages.fbs
  USES shardwire_datapath)

# Under the sanitizers, GCC 12 takes a new std::stop_source for uninitialised. Other builds check.
if(SHARDWIRE_SANITIZE)
  target_compile_options(shardwire_endpoint PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()
