add_executable(planning_benchmark EXCLUDE_FROM_ALL
  planning.cpp scale.cpp scale_run_size.cpp scale_trainers.cpp)
target_link_libraries(planning_benchmark PRIVATE shardwire_tools)
