shardwire_test(capi SOURCES capi_test.cpp USES shardwire_capi test_support)
