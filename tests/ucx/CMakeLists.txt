if(NOT TARGET shardwire_ucx_schemas)
  return()
endif()

shardwire_test(ucx SOURCES ucx_test.cpp USES test_support shardwire_endpoint
  SETS SHARDWIRE_TEST_UCX=shm LABELS ucx)
add_dependencies(ucx_test test_peer)
add_dependencies(ucx_tests conformance_test)

add_test(NAME ucx_tcp COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/launch $<TARGET_FILE:ucx_test>
         --gtest_brief=1)
add_test(NAME ucx_conformance_shm COMMAND conformance_test --gtest_brief=1 --gtest_filter=All/*)
add_test(NAME ucx_conformance_tcp COMMAND conformance_test --gtest_brief=1 --gtest_filter=All/*)
foreach(name IN ITEMS ucx_tcp ucx_conformance_shm ucx_conformance_tcp)
  string(REGEX REPLACE ".*_" "" tls ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600
                       ENVIRONMENT "SHARDWIRE_TOKEN=test-token;SHARDWIRE_TEST_UCX=${tls}")
endforeach()
set_tests_properties(ucx_tcp ucx_conformance_shm ucx_conformance_tcp PROPERTIES LABELS ucx)
