if(NOT TARGET shardwire_libfabric_schemas)
  return()
endif()

add_library(efa_double SHARED efa_double.cpp)
set_target_properties(efa_double PROPERTIES CXX_VISIBILITY_PRESET default)
target_include_directories(efa_double PRIVATE ${PROJECT_SOURCE_DIR})
target_include_directories(efa_double SYSTEM PRIVATE ${LIBFABRIC_INCLUDE_DIR})
target_compile_options(efa_double PRIVATE -O0)
target_link_libraries(efa_double PRIVATE ${CMAKE_DL_LIBS})

shardwire_test(efa SOURCES efa_test.cpp USES test_support efa_double LABELS threads)
target_compile_definitions(efa_test PRIVATE EFA_DOUBLE="$<TARGET_FILE:efa_double>")

shardwire_test(libfabric SOURCES libfabric_test.cpp USES test_support LABELS libfabric)
add_dependencies(libfabric_test test_peer)
add_dependencies(libfabric_tests conformance_test)
