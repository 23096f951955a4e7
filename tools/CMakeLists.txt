shardwire_module(tools
  SOURCES bench/cases.cpp bench/gpu_ceilings.cpp bench/link_ceilings.cpp bench/measure.cpp
          bench/memory_ceilings.cpp bench/output.cpp bench/remote.cpp bench/rows.cpp bench/team.cpp
          checkpoint/checkpoint.cpp checkpoint/checkpoint_files.cpp checkpoint/model.cpp
          checkpoint/packing.cpp checkpoint/safetensors.cpp
          cli/argument_values.cpp cli/child_process.cpp cli/console.cpp cli/input_file.cpp
          cli/machine.cpp cli/metrics_file.cpp cli/output_file.cpp cli/progress_bar.cpp
          cli/record.cpp cli/signals.cpp cli/slice_expression.cpp
          commands/bench_command.cpp commands/command_line.cpp commands/demo_command.cpp
          commands/doctor_command.cpp commands/get_command.cpp commands/list_command.cpp
          commands/plan_command.cpp commands/registry_command.cpp commands/run.cpp
          commands/self_test.cpp commands/serve_command.cpp commands/survey_records.cpp
          commands/survey_tables.cpp
          synthetic/cluster.cpp synthetic/codec.cpp synthetic/pattern.cpp synthetic/plain_socket.cpp
          synthetic/plain_streams.cpp synthetic/reshard.cpp synthetic/volume.cpp
  USES shardwire_engine shardwire_datapath Boost::json)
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
