shardwire_module(tools
  SOURCES argument_values.cpp bench_command.cpp checkpoint.cpp checkpoint_files.cpp
          child_process.cpp command_line.cpp console.cpp demo_command.cpp doctor_command.cpp
          get_command.cpp input_file.cpp list_command.cpp machine.cpp metrics_file.cpp model.cpp
          output_file.cpp packing.cpp pattern.cpp plan_command.cpp progress_bar.cpp record.cpp
          registry_command.cpp reshard.cpp run.cpp safetensors.cpp self_test.cpp serve_command.cpp
          signals.cpp slice_expression.cpp survey_records.cpp survey_tables.cpp
          synthetic_cluster.cpp synthetic_codec.cpp synthetic_volume.cpp bench/cases.cpp
          bench/gpu_ceilings.cpp bench/link_ceilings.cpp bench/measure.cpp bench/memory_ceilings.cpp
          bench/output.cpp bench/plain_socket.cpp bench/plain_streams.cpp bench/remote.cpp
          bench/rows.cpp bench/team.cpp
  USES shardwire_engine shardwire_endpoint Boost::json)
target_link_libraries(shardwire_tools PRIVATE CLI11::CLI11)
if(TARGET shardwire_cuda)
  target_link_libraries(shardwire_tools PRIVATE shardwire_cuda)
  set_source_files_properties(bench/gpu_ceilings.cpp PROPERTIES COMPILE_DEFINITIONS SHARDWIRE_HAS_CUDA)
endif()
set_source_files_properties(command_line.cpp doctor_command.cpp PROPERTIES
  COMPILE_DEFINITIONS SHARDWIRE_VERSION="${PROJECT_VERSION}")
# It runs once, and optimising CLI11 would double the time that it takes to compile.
set_source_files_properties(command_line.cpp PROPERTIES COMPILE_OPTIONS -O0)

add_executable(shardwire_command main.cpp)
set_target_properties(shardwire_command PROPERTIES OUTPUT_NAME shardwire)
target_link_libraries(shardwire_command PRIVATE shardwire_tools)
install(TARGETS shardwire_command)
