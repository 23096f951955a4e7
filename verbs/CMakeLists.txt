shardwire_module(verbs SCHEMAS handshake/wire.fbs USES shardwire_gpu shardwire_net ${CMAKE_DL_LIBS})
target_include_directories(shardwire_verbs SYSTEM PUBLIC ${IBVERBS_INCLUDE_DIR})
