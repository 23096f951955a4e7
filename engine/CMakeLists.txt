shardwire_module(engine
  SOURCES announcer.cpp binding.cpp call.cpp casts.cpp catalog.cpp client.cpp completeness.cpp
          deletion.cpp destinations.cpp fetch.cpp group.cpp incumbents.cpp key_match.cpp
          key_names.cpp key_store.cpp lease_set.cpp lease_table.cpp listing.cpp located.cpp
          manifest.cpp names.cpp negotiation.cpp neighbours.cpp presence.cpp publisher.cpp pulls.cpp
          put_version.cpp read_plan.cpp reading.cpp relay.cpp replicas.cpp roster.cpp round.cpp
          sampler.cpp seals.cpp share_reader.cpp share_view.cpp source.cpp subscriber.cpp
          succession.cpp survey.cpp task.cpp verification.cpp views.cpp volume.cpp volume_core.cpp
          write_guard.cpp
  SCHEMAS records.fbs
  USES shardwire_endpoint shardwire_registry)
