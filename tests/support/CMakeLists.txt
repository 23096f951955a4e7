add_library(test_support STATIC gpu.cpp peer_process.cpp tensors.cpp)
target_link_libraries(test_support PUBLIC shardwire_backend)
target_compile_definitions(test_support PRIVATE SHARDWIRE_TEST_CUDA=$<TARGET_EXISTS:shardwire_cuda>)
if(TARGET shardwire_cuda)
  add_dependencies(test_support cuda_double)
endif()

add_executable(test_peer peer_main.cpp)
target_link_libraries(test_peer PRIVATE test_support)
