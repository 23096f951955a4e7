shardwire_module(engine
  SOURCES binding.cpp call.cpp catalog.cpp client.cpp destinations.cpp fetch.cpp group.cpp
          key_store.cpp lease_set.cpp lease_table.cpp located.cpp manifest.cpp names.cpp
          neighbours.cpp publisher.cpp put_version.cpp read_plan.cpp reading.cpp relay.cpp
          roster.cpp round.cpp seals.cpp share_reader.cpp share_view.cpp source.cpp subscriber.cpp
          task.cpp verification.cpp views.cpp volume.cpp volume_core.cpp
          completeness.cpp listing.cpp presence.cpp succession.cpp survey.cpp
  SCHEMAS records.fbs
  USES shardwire_endpoint shardwire_registry)
