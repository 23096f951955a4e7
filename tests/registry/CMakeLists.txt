add_library(registry_rig STATIC etcd_server.cpp relay.cpp)
target_link_libraries(registry_rig PUBLIC test_support)

shardwire_test(registry
  SOURCES backlog_test.cpp directory_test.cpp growth_test.cpp large_runs_test.cpp restarts_test.cpp returns_test.cpp
    survey_test.cpp
  USES registry_rig
  LABELS threads)
add_dependencies(registry_test test_peer)

add_executable(registry_bench bench_growth.cpp bench_jobs.cpp bench_site.cpp registry_bench.cpp)
target_link_libraries(registry_bench PRIVATE registry_rig)
