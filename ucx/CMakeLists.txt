# Only the headers are needed: the library is loaded at run time.
option(SHARDWIRE_UCX "Support the ucx transport, if its headers are found" ON)
if(SHARDWIRE_UCX)
  find_path(UCX_INCLUDE_DIR ucp/api/ucp.h)
endif()

if(NOT SHARDWIRE_UCX OR NOT UCX_INCLUDE_DIR)
  message(NOTICE "shardwire: the ucx transport is off; it needs SHARDWIRE_UCX and ucp/api/ucp.h")
  shardwire_module(ucx SOURCES absent.cpp USES shardwire_core)
  return()
endif()

shardwire_module(ucx
  SOURCES channel.cpp context.cpp library.cpp peer_worker.cpp settings.cpp stream_server.cpp
          ucx.cpp worker.cpp
  SCHEMAS wire.fbs
  USES shardwire_layout shardwire_net ${CMAKE_DL_LIBS})
target_include_directories(shardwire_ucx SYSTEM PRIVATE ${UCX_INCLUDE_DIR})
