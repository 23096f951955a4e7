shardwire_module(registry SCHEMAS etcd/stored.fbs USES shardwire_net OpenSSL::SSL shardwire_json)
# As for net/rpc/reactor.cpp, with which it shares Asio's inline functions.
set_source_files_properties(etcd/http.cpp PROPERTIES
  COMPILE_DEFINITIONS BOOST_ASIO_DISABLE_FENCED_BLOCK)
