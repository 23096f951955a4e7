shardwire_test(net SOURCES fork_test.cpp message_test.cpp net_test.cpp token_test.cpp
  USES test_support LABELS threads)
