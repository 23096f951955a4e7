shardwire_module(capi USES shardwire_endpoint shardwire_engine)
target_compile_definitions(shardwire_capi PRIVATE SHARDWIRE_VERSION="${PROJECT_VERSION}")
