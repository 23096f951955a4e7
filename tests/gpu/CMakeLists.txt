add_subdirectory(double)

if(NOT TARGET shardwire_cuda)
  message(NOTICE "shardwire: the GPU tests are left out, but for the kernel's host build")
  shardwire_test(gpu SOURCES kernel_test.cpp USES test_support host_kernel)
  return()
endif()

shardwire_test(gpu
  SOURCES digest_test.cpp kernel_test.cpp memory_test.cpp quantize_test.cpp sleep_test.cpp steered_test.cpp
  USES quantize_fixture host_kernel
  LABELS threads)
add_dependencies(gpu_test test_peer)

add_test(NAME gpu_doctor COMMAND shardwire_command doctor --transport tcp)
set_tests_properties(gpu_doctor PROPERTIES
  ENVIRONMENT LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR}/double
  PASS_REGULAR_EXPRESSION "cuda:1 +Double GPU 1\n +local: CUDA IPC[^\n]*\n +verbs: [^\n]*\n +tcp: staged"
  FAIL_REGULAR_EXPRESSION "does not work;violation")
