shardwire_module(tools USES shardwire_engine shardwire_endpoint shardwire_json)
target_link_libraries(shardwire_tools PRIVATE CLI11::CLI11)
if(TARGET shardwire_cuda)
  target_link_libraries(shardwire_tools PRIVATE shardwire_cuda)
  set_source_files_properties(bench/gpu_ceilings.cpp PROPERTIES COMPILE_DEFINITIONS SHARDWIRE_HAS_CUDA)
endif()
set_source_files_properties(commands/command_line.cpp commands/doctor_command.cpp PROPERTIES
  COMPILE_DEFINITIONS SHARDWIRE_VERSION="${PROJECT_VERSION}")
# It runs once, and optimising CLI11 would double the time that it takes to compile.
set_source_files_properties(commands/command_line.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_executable(shardwire_command commands/main.cpp)
set_target_properties(shardwire_command PROPERTIES OUTPUT_NAME shardwire)
target_link_libraries(shardwire_command PRIVATE shardwire_tools)
install(TARGETS shardwire_command)
