shardwire_module(registry SCHEMAS etcd/stored.fbs USES shardwire_net OpenSSL::SSL Boost::json)
set_source_files_properties(etcd/json.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
