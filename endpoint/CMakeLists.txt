shardwire_module(endpoint SCHEMAS messages.fbs USES shardwire_datapath)

# Under the sanitizers, GCC 12 takes a new std::stop_source for uninitialised. Other builds check.
if(SHARDWIRE_SANITIZE)
  target_compile_options(shardwire_endpoint PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()
