shardwire_test(core SOURCES core_test.cpp USES shardwire_core LABELS threads)
