shardwire_test(engine
  SOURCES keys_test.cpp manifest_test.cpp metrics_test.cpp shares_test.cpp staging_test.cpp
    threads_test.cpp
  USES test_support
  LABELS threads)
shardwire_test(versions
  SOURCES commit_test.cpp deltas_test.cpp release_test.cpp slow_readers_test.cpp
  USES test_support
  LABELS threads)
add_dependencies(versions_test test_peer)
shardwire_test(closing SOURCES closing_test.cpp USES test_support LABELS threads)
shardwire_test(conformance
  SOURCES conformance_test.cpp many_ranks_test.cpp races_test.cpp resync_test.cpp
  USES test_support
  LABELS softroce threads)
add_dependencies(conformance_test test_peer)
shardwire_test(fallback SOURCES fallback_test.cpp USES test_support verbs_double LABELS threads)
shardwire_test(cluster
  SOURCES changes_test.cpp failover_test.cpp fan_out_test.cpp lease_table_test.cpp resharing_test.cpp
    run_layouts_test.cpp runs_test.cpp source_health_test.cpp
  USES test_support
  LABELS threads)
add_dependencies(cluster_test test_peer)

# It reads glibc's count of the heap, which the sanitizers replace. That count is exact only with no
# cache for each thread.
if(NOT SHARDWIRE_SANITIZE)
  shardwire_test(leaks SOURCES leaks_test.cpp USES test_support verbs_double
    SETS GLIBC_TUNABLES=glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1)
endif()
