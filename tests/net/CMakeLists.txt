find_library(FLATBUFFERS_LIBRARY flatbuffers REQUIRED)
shardwire_test(net SOURCES codecs_test.cpp fork_test.cpp message_test.cpp net_test.cpp token_test.cpp
  USES test_support shardwire_json ${FLATBUFFERS_LIBRARY} LABELS threads)
target_compile_definitions(net_test PRIVATE SHARDWIRE_VERSION="${PROJECT_VERSION}")
