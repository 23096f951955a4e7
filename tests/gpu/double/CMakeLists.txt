add_library(host_kernel STATIC kernel.cpp)
target_include_directories(host_kernel PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
# It runs once for every thread of a GPU, and reads the same bytes as units of several types.
target_compile_options(host_kernel PRIVATE -O2 -fno-strict-aliasing)
add_custom_target(gpu_double)
if(NOT TARGET shardwire_cuda)
  return()
endif()

# Named as the real library, but in a folder of its own. A program gets it from test::load_driver,
# or with this folder in LD_LIBRARY_PATH.
add_library(cuda_double SHARED devices.cpp entry.cpp memory.cpp nic.cpp sharing.cpp streams.cpp)
set_target_properties(cuda_double PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(cuda_double SYSTEM PRIVATE
  $<TARGET_PROPERTY:shardwire_gpu,INTERFACE_SYSTEM_INCLUDE_DIRECTORIES>)
target_link_libraries(cuda_double PRIVATE host_kernel Threads::Threads)
add_dependencies(gpu_double cuda_double)
