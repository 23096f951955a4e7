shardwire_test(endpoint SOURCES endpoint_test.cpp USES shardwire_endpoint LABELS threads)
