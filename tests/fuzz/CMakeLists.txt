# To keep this build short, it has only the sources that the targets reach, joined into a few units.
function(add_unit name)
  list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/ OUTPUT_VARIABLE sources)
  target_sources(parsers PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${name})
endfunction()

add_compile_options(-fsanitize=fuzzer-no-link)
# Clang reports a call inside libstdc++ 12's stable_sort.
add_compile_options(-Wno-deprecated-declarations)

add_library(parsers STATIC)
set_target_properties(parsers PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_include_directories(parsers PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_include_directories(parsers SYSTEM PUBLIC ${SHARDWIRE_GENERATED})
target_link_libraries(parsers PUBLIC ${SHARDWIRE_FMT} Threads::Threads OpenSSL::Crypto shardwire_json)
add_dependencies(parsers shardwire_schemas)

add_unit(layout
  core/parsing.cpp core/tensor/dtype.cpp core/tensor/tensor.cpp core/text.cpp
  layout/copies.cpp layout/host_copy.cpp layout/line_copy.cpp layout/mesh.cpp layout/notation.cpp
  layout/planning/coverage.cpp layout/planning/merge.cpp layout/planning/planner.cpp
  layout/planning/shard_index.cpp layout/planning/tiling.cpp layout/run_cursor.cpp
  layout/selection.cpp)
add_unit(messages
  endpoint/descriptor.cpp endpoint/write_items.cpp
  engine/records/located.cpp engine/records/manifest.cpp engine/records/record_keys.cpp
  engine/records/entry_lists.cpp engine/records/run_history.cpp engine/records/run_layout.cpp
  engine/records/share_view.cpp
  net/auth/authenticator.cpp net/release.cpp net/rpc/connection.cpp net/rpc/frame.cpp
  net/rpc/message.cpp registry/codec.cpp registry/store.cpp transport/copy_list.cpp
  verbs/devices/address.cpp verbs/handshake/pairing.cpp verbs/handshake/wire.cpp)
add_unit(text
  core/printable.cpp net/address.cpp net/auth/token_text.cpp registry/etcd_settings.cpp
  tools/checkpoint/packing.cpp tools/checkpoint/safetensors.cpp tools/cli/argument_values.cpp
  tools/cli/record.cpp tools/cli/slice_expression.cpp verbs/devices/port_request.cpp)
target_compile_definitions(parsers PRIVATE
  SHARDWIRE_MAJOR=${PROJECT_VERSION_MAJOR} SHARDWIRE_MINOR=${PROJECT_VERSION_MINOR})

# What parses nothing is built quickly: with no optimisation and no feedback for the fuzzer.
set(plumbing
  core/concurrency/deadline.cpp core/concurrency/thread.cpp core/concurrency/thread_pool.cpp
  core/fail.cpp core/log.cpp core/mapping.cpp core/metrics/meters.cpp core/random.cpp
  net/auth/token.cpp net/close_on_fork.cpp net/interfaces.cpp net/links.cpp net/rpc/reactor.cpp
  net/socket.cpp registry/directory.cpp tools/cli/console.cpp transport/region_table.cpp)
list(TRANSFORM plumbing PREPEND ${PROJECT_SOURCE_DIR}/)
add_library(plumbing OBJECT ${plumbing})
set_target_properties(plumbing PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_compile_options(plumbing PRIVATE -O0 -fno-sanitize=fuzzer-no-link,undefined)
target_link_libraries(plumbing PRIVATE parsers)

add_custom_target(fuzzers)
foreach(name IN ITEMS message descriptor safetensors layout)
  add_executable(${name}_fuzzer ${name}_fuzzer.cpp)
  target_compile_options(${name}_fuzzer PRIVATE -O0)
  target_link_libraries(${name}_fuzzer PRIVATE parsers plumbing)
  target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
  add_dependencies(fuzzers ${name}_fuzzer)
endforeach()
target_sources(message_fuzzer PRIVATE connection_cases.cpp registry_cases.cpp transport_cases.cpp)
set_target_properties(message_fuzzer PROPERTIES UNITY_BUILD ON)
