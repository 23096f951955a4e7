shardwire_test(engine
  SOURCES keys_test.cpp manifest_test.cpp metrics_test.cpp shares_test.cpp threads_test.cpp
  USES test_support
  LABELS threads)
shardwire_test(conformance
  SOURCES conformance_test.cpp races_test.cpp
  USES test_support
  LABELS softroce)
add_dependencies(conformance_test test_peer)
shardwire_test(fallback SOURCES fallback_test.cpp USES test_support verbs_double LABELS threads)
shardwire_test(cluster
  SOURCES failover_test.cpp fan_out_test.cpp lease_table_test.cpp resharing_test.cpp runs_test.cpp
    suspects_test.cpp
  USES test_support
  LABELS threads)
add_dependencies(cluster_test test_peer)
