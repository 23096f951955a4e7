shardwire_test(net SOURCES net_test.cpp USES shardwire_net LABELS threads)
