shardwire_module(capi SOURCES boundary.cpp endpoint.cpp keys.cpp monitoring.cpp USES shardwire_backend)
