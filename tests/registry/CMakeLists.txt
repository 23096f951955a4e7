shardwire_test(registry SOURCES directory_test.cpp USES shardwire_registry LABELS threads)
