find_library(FLATBUFFERS_LIBRARY flatbuffers REQUIRED)
shardwire_test(wire SOURCES samples_test.cpp USES shardwire_endpoint shardwire_engine ${FLATBUFFERS_LIBRARY})
