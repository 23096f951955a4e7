shardwire_module(verbs
  SOURCES accept.cpp address.cpp channel.cpp connect.cpp device.cpp driver.cpp gpu_direct.cpp
          hardware.cpp lane.cpp locked_memory.cpp memory.cpp pairing.cpp poller.cpp port_choice.cpp
          port_request.cpp probe.cpp queue_pair.cpp routes.cpp send_queue.cpp topology.cpp
          unroller.cpp verbs.cpp wire.cpp
  SCHEMAS wire.fbs
  USES shardwire_gpu shardwire_net ${CMAKE_DL_LIBS})
target_include_directories(shardwire_verbs SYSTEM PUBLIC ${IBVERBS_INCLUDE_DIR} PRIVATE ${HWLOC_INCLUDE_DIR})
