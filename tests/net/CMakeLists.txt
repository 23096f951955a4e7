shardwire_test(net SOURCES net_test.cpp token_test.cpp
  USES test_support LABELS threads)
