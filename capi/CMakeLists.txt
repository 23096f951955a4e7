shardwire_module(capi SOURCES boundary.cpp endpoint.cpp keys.cpp monitoring.cpp USES shardwire_backend)
target_compile_definitions(shardwire_capi PRIVATE SHARDWIRE_VERSION="${PROJECT_VERSION}")
