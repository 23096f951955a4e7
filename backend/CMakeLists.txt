shardwire_module(backend
  SOURCES batch_core.cpp delivery.cpp descriptor.cpp endpoint.cpp inbox.cpp notification_queue.cpp
          plan.cpp region_core.cpp
  SCHEMAS messages.fbs
  USES shardwire_engine)
