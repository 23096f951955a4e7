find_package(GTest REQUIRED)
include(GoogleTest)

function(shardwire_annotate_sendmsg target)
  if(SHARDWIRE_SANITIZE STREQUAL thread)
    target_sources(${target} PRIVATE ${PROJECT_SOURCE_DIR}/tests/support/thread_sanitizer.cpp)
    target_link_options(${target} PRIVATE LINKER:--wrap=sendmsg)
  endif()
endfunction()

# The GoogleTest program NAME_test, with a CTest test NAME.SUITE.CASE for each case. SETS is one more
# VARIABLE=VALUE for them. LABELS say where else they run: "threads" under ThreadSanitizer, "ucx" and
# "libfabric" on each release of that library, and "softroce" in the Soft-RoCE guest.
function(shardwire_test name)
  cmake_parse_arguments(ARG "" "SETS" "SOURCES;USES;LABELS" ${ARGN})
  add_executable(${name}_test ${ARG_SOURCES})
  target_link_libraries(${name}_test PRIVATE ${ARG_USES} GTest::gmock GTest::gtest_main)
  target_compile_definitions(${name}_test PRIVATE SHARDWIRE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  # Optimising GoogleTest's macros costs far more time than it saves.
  target_compile_options(${name}_test PRIVATE -O0)
  shardwire_annotate_sendmsg(${name}_test)

  set(properties TIMEOUT 600 ENVIRONMENT SHARDWIRE_TOKEN=test-token)
  foreach(label IN LISTS ARG_LABELS)
    add_dependencies(${label}_tests ${name}_test)
  endforeach()
  # There the cases have other parameters, and starting a process is slow, so it is one CTest test.
  if(softroce IN_LIST ARG_LABELS)
    add_test(NAME ${name}_on_rdma COMMAND ${name}_test --gtest_brief=1)
    set_tests_properties(${name}_on_rdma PROPERTIES ${properties} LABELS softroce)
    list(REMOVE_ITEM ARG_LABELS softroce)
  endif()
  if(ARG_LABELS)
    list(APPEND properties LABELS ${ARG_LABELS})
  endif()
  if(ARG_SETS)
    string(REGEX REPLACE "^([^=]+)=(.*)" "\\1=set:\\2" setting ${ARG_SETS})
    list(APPEND properties ENVIRONMENT_MODIFICATION ${setting})
  endif()
  gtest_discover_tests(${name}_test TEST_PREFIX ${name}. NO_PRETTY_VALUES DISCOVERY_MODE PRE_TEST
                       DISCOVERY_TIMEOUT 120 PROPERTIES ${properties})
endfunction()
add_custom_target(ucx_tests)
add_custom_target(libfabric_tests)
add_custom_target(softroce_tests)
add_custom_target(threads_tests)

# The transports are tested through the endpoint, and by the engine's conformance suite.
list(REMOVE_ITEM SHARDWIRE_FOLDERS transport)
foreach(folder IN ITEMS support ${SHARDWIRE_FOLDERS} engine/quantize)
  add_subdirectory(${folder})
endforeach()

# Only SHARDWIRE_FUZZ builds these. With flags on record, clang-tidy checks them in one pass.
add_library(fuzz_cases OBJECT EXCLUDE_FROM_ALL
  fuzz/connection_cases.cpp fuzz/message_fuzzer.cpp fuzz/registry_cases.cpp fuzz/transport_cases.cpp)
target_link_libraries(fuzz_cases PRIVATE test_support)

# Here they meet this project's warnings and sanitizers. scripts/check-install builds them outside.
enable_language(C)
foreach(source IN ITEMS slice_read/main.cpp key_value_store/main.cpp c_program/main.c)
  cmake_path(GET source PARENT_PATH example)
  add_executable(${example}_example ${PROJECT_SOURCE_DIR}/examples/${source})
  target_link_libraries(${example}_example PRIVATE shardwire::shardwire)
  add_test(NAME ${example}_example COMMAND ${example}_example)
  set_tests_properties(${example}_example PROPERTIES ENVIRONMENT SHARDWIRE_TOKEN=test-token)
endforeach()
