shardwire_module(net
  SOURCES address.cpp authenticator.cpp connection.cpp frame.cpp listener.cpp reactor.cpp
          socket.cpp token.cpp
  SCHEMAS wire.fbs
  USES shardwire_core OpenSSL::Crypto Boost::headers)
