shardwire_module(verbs
  SOURCES accept.cpp channel.cpp connect.cpp gpu_direct.cpp probe.cpp routes.cpp verbs.cpp
          devices/address.cpp devices/device.cpp devices/driver.cpp devices/hardware.cpp
          devices/locked_memory.cpp devices/port_choice.cpp devices/port_request.cpp
          devices/topology.cpp
          handshake/pairing.cpp handshake/wire.cpp
          queues/lane.cpp queues/memory.cpp queues/poller.cpp queues/queue_pair.cpp
          queues/send_queue.cpp queues/unroller.cpp
  SCHEMAS handshake/wire.fbs
  USES shardwire_gpu shardwire_net ${CMAKE_DL_LIBS})
target_include_directories(shardwire_verbs SYSTEM PUBLIC ${IBVERBS_INCLUDE_DIR} PRIVATE ${HWLOC_INCLUDE_DIR})
