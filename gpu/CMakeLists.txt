option(SHARDWIRE_GPU "Support CUDA memory, if the toolkit is found" ON)
if(SHARDWIRE_GPU)
  find_package(CUDAToolkit 12 QUIET)
endif()

set(portable gather.cpp moves.cpp tensor.cpp)
if(NOT SHARDWIRE_GPU OR NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  message(NOTICE "shardwire: GPU support is off; it needs SHARDWIRE_GPU and nvcc 12 or later on PATH")
  shardwire_module(gpu SOURCES ${portable} absent.cpp USES shardwire_layout)
  return()
endif()

# A GPU runs code for any earlier architecture of its generation, and later ones compile the PTX.
set(architectures 80 90)
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND architectures 100 120)
endif()
set(SHARDWIRE_CUDA_ARCHITECTURES ${architectures} CACHE STRING "The GPUs to compile the kernel for")
list(TRANSFORM SHARDWIRE_CUDA_ARCHITECTURES REPLACE ".+" "-gencode=arch=compute_\\0,code=sm_\\0"
  OUTPUT_VARIABLE architectures)
set(image ${CMAKE_CURRENT_BINARY_DIR}/kernel.fatbin)
add_custom_command(OUTPUT ${image}
  COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --fatbin -std=c++20 --expt-relaxed-constexpr
          ${architectures} -gencode=arch=compute_80,code=compute_80
          $<$<BOOL:${SHARDWIRE_WERROR}>:-Werror=all-warnings>
          -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include -MD -MF ${image}.d
          -o ${image} ${CMAKE_CURRENT_SOURCE_DIR}/kernels/kernels.cu
  DEPENDS kernels/kernels.cu DEPFILE ${image}.d COMMAND_EXPAND_LISTS)

# Only the toolkit's headers are needed: the driver is loaded at run time.
shardwire_module(gpu
  SOURCES ${portable} copy.cpp devices.cpp digest.cpp driver.cpp kernels/image.cpp ipc.cpp launch.cpp
    memory.cpp quantize.cpp streams.cpp
  USES shardwire_layout ${CMAKE_DL_LIBS})
target_include_directories(shardwire_gpu SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
set_source_files_properties(kernels/image.cpp PROPERTIES
  COMPILE_DEFINITIONS SHARDWIRE_KERNEL_IMAGE="${image}" OBJECT_DEPENDS ${image})

# Exists only in a build with GPU support, for code that calls the driver through gpu/driver.hpp.
add_library(shardwire_cuda INTERFACE)
target_link_libraries(shardwire_cuda INTERFACE shardwire_gpu)
