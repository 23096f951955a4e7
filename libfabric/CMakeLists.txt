# Only the headers are needed: the library is loaded at run time.
option(SHARDWIRE_LIBFABRIC "Support the libfabric transport, if its headers are found" ON)
if(SHARDWIRE_LIBFABRIC)
  find_path(LIBFABRIC_INCLUDE_DIR rdma/fi_ext.h HINTS /opt/amazon/efa/include)
endif()

if(NOT SHARDWIRE_LIBFABRIC OR NOT LIBFABRIC_INCLUDE_DIR)
  message(NOTICE
    "shardwire: the libfabric transport is off; it needs SHARDWIRE_LIBFABRIC and rdma/fi_ext.h")
  shardwire_module(libfabric SOURCES absent.cpp efa.cpp USES shardwire_verbs)
  return()
endif()

shardwire_module(libfabric
  SOURCES accept.cpp channel.cpp efa.cpp libfabric.cpp memory.cpp nic.cpp nics.cpp rails.cpp
          read_queue.cpp objects/domain.cpp objects/endpoint.cpp objects/library.cpp
          objects/provider.cpp
  SCHEMAS wire.fbs
  USES shardwire_layout shardwire_verbs ${CMAKE_DL_LIBS})
target_include_directories(shardwire_libfabric SYSTEM PRIVATE ${LIBFABRIC_INCLUDE_DIR})
