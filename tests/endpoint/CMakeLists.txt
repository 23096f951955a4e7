shardwire_test(endpoint SOURCES endpoint_test.cpp USES test_support LABELS threads)
