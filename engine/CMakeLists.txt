shardwire_module(engine
  SOURCES catalog/announcer.cpp catalog/catalog.cpp catalog/key_match.cpp catalog/presence.cpp
          catalog/pulls.cpp
          client/client.cpp client/deletion.cpp client/fetch.cpp client/relay.cpp
          client/subscriber.cpp
          memory/binding.cpp memory/casts.cpp memory/checked_part.cpp memory/destinations.cpp
          memory/publication_digests.cpp memory/sampler.cpp memory/views.cpp memory/write_guard.cpp
          read/group.cpp read/lease_set.cpp read/negotiation.cpp read/read_attempt.cpp
          read/read_plan.cpp read/reading.cpp read/relay_selector.cpp read/replicas.cpp
          read/share_reader.cpp read/verification.cpp
          records/key_names.cpp records/located.cpp records/manifest.cpp records/put_version.cpp
          records/record_keys.cpp records/run_history.cpp records/share_view.cpp
          survey/completeness.cpp survey/listing.cpp survey/survey.cpp
          volume/key_store.cpp volume/lease_table.cpp volume/membership.cpp
          volume/name_conflicts.cpp volume/publisher.cpp volume/volume.cpp volume/volume_core.cpp
  SCHEMAS records/records.fbs
  USES shardwire_datapath shardwire_registry)
