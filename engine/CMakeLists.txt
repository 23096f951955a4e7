shardwire_module(engine
  SOURCES binding.cpp call.cpp catalog.cpp client.cpp completeness.cpp deletion.cpp destinations.cpp
          fetch.cpp group.cpp key_store.cpp lease_set.cpp lease_table.cpp listing.cpp located.cpp
          manifest.cpp names.cpp negotiation.cpp neighbours.cpp presence.cpp publisher.cpp
          put_version.cpp read_plan.cpp reading.cpp relay.cpp roster.cpp round.cpp seals.cpp
          share_reader.cpp share_view.cpp source.cpp subscriber.cpp succession.cpp survey.cpp
          task.cpp verification.cpp views.cpp volume.cpp volume_core.cpp
  SCHEMAS records.fbs
  USES shardwire_endpoint shardwire_registry)
