shardwire_module(net
  SOURCES address.cpp authenticator.cpp close_on_fork.cpp connection.cpp frame.cpp interfaces.cpp
          links.cpp listener.cpp listening.cpp message.cpp open_ports.cpp reactor.cpp socket.cpp
          token.cpp token_text.cpp
  SCHEMAS wire.fbs
  USES shardwire_core OpenSSL::Crypto Boost::headers)
# Asio's fences serve strands, which are not used here, and ThreadSanitizer cannot model them.
set_source_files_properties(reactor.cpp PROPERTIES
  COMPILE_DEFINITIONS BOOST_ASIO_DISABLE_FENCED_BLOCK)
