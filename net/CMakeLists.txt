shardwire_module(net SCHEMAS ids.fbs rpc/wire.fbs USES shardwire_core OpenSSL::Crypto Boost::headers)
set_source_files_properties(release.cpp PROPERTIES COMPILE_DEFINITIONS
  "SHARDWIRE_MAJOR=${PROJECT_VERSION_MAJOR};SHARDWIRE_MINOR=${PROJECT_VERSION_MINOR}")
# Asio's fences serve strands, which are not used here, and ThreadSanitizer cannot model them.
set_source_files_properties(rpc/reactor.cpp PROPERTIES
  COMPILE_DEFINITIONS BOOST_ASIO_DISABLE_FENCED_BLOCK)
