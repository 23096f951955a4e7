add_library(command_testing STATIC command.cpp files.cpp)
target_link_libraries(command_testing PUBLIC shardwire_core PRIVATE shardwire_json)
target_compile_definitions(command_testing PRIVATE
  SHARDWIRE_COMMAND="$<TARGET_FILE:shardwire_command>")
add_dependencies(command_testing shardwire_command)

shardwire_test(tools
  SOURCES addresses_test.cpp checkpoint_test.cpp doctor_test.cpp monitoring_test.cpp
          parsers_test.cpp plan_test.cpp serve_and_get_test.cpp standalone_test.cpp
  USES shardwire_tools command_testing registry_rig test_support)
target_compile_definitions(tools_test PRIVATE
  SHARDWIRE_TEST_MODELS="${CMAKE_CURRENT_SOURCE_DIR}/models")
shardwire_test(tools_rdma SOURCES rdma_test.cpp USES command_testing LABELS softroce)
if(TARGET cuda_double)
  add_dependencies(tools_test cuda_double)
  target_compile_definitions(tools_test PRIVATE SHARDWIRE_CUDA_DOUBLE="$<TARGET_FILE_DIR:cuda_double>")
endif()
