shardwire_module(backend
  SOURCES batch_core.cpp delivery.cpp descriptor.cpp endpoint.cpp inbox.cpp notification_queue.cpp
          parcels.cpp plan.cpp region_core.cpp
  SCHEMAS messages.fbs
  USES shardwire_engine)

# Under the sanitizers, GCC 12 takes a new std::stop_source for uninitialised. Other builds check.
if(SHARDWIRE_SANITIZE)
  target_compile_options(shardwire_backend PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()
