shardwire_module(registry
  SOURCES codec.cpp directory.cpp server.cpp server_directory.cpp store.cpp
  USES shardwire_net)
