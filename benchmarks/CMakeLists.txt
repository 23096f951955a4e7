add_executable(planning_benchmark EXCLUDE_FROM_ALL
  planning.cpp scale.cpp scale_run_size.cpp scale_trainers.cpp)
target_link_libraries(planning_benchmark PRIVATE shardwire_tools)

find_library(LIBFABRIC_LIBRARY fabric)
if(TARGET shardwire_libfabric_schemas AND LIBFABRIC_LIBRARY)
  add_executable(fi_read_loop EXCLUDE_FROM_ALL fi_read_loop.cpp)
  target_include_directories(fi_read_loop SYSTEM PRIVATE ${LIBFABRIC_INCLUDE_DIR})
  target_link_libraries(fi_read_loop PRIVATE ${LIBFABRIC_LIBRARY})
endif()
