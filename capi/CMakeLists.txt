shardwire_module(capi SOURCES boundary.cpp endpoint.cpp keys.cpp USES shardwire_backend)
