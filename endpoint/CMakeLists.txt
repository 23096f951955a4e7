shardwire_module(endpoint
  SOURCES address_space.cpp arena.cpp batch.cpp cost_model.cpp endpoint.cpp gpu_regions.cpp
          job_size.cpp owner_session.cpp packer.cpp peer.cpp region.cpp remap_watch.cpp reports.cpp
          staging.cpp step.cpp traffic_meter.cpp transfer.cpp transports.cpp unmap_listener.cpp
  USES shardwire_transport shardwire_ucx shardwire_verbs)
