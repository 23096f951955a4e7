shardwire_module(datapath
  SOURCES cost_model.cpp job_size.cpp reports.cpp traffic_meter.cpp transports.cpp
          memory/address_space.cpp memory/arena.cpp memory/gpu_regions.cpp memory/region.cpp
          memory/remap_watch.cpp memory/staging.cpp memory/unmap_listener.cpp
          peers/data_path.cpp peers/owner_session.cpp peers/packer.cpp peers/peer.cpp
          peers/requests.cpp peers/source_health.cpp
          transfer/peer_batch.cpp transfer/step.cpp transfer/transfer.cpp
  USES shardwire_transport shardwire_ucx shardwire_verbs)
