shardwire_test(core SOURCES core_test.cpp monitoring_test.cpp USES shardwire_core LABELS threads)
