cmake_minimum_required(VERSION 3.25)
project(shardwire VERSION 0.2.0 LANGUAGES CXX
  DESCRIPTION "Zero-copy RDMA transfer engine for sharded tensors")

option(SHARDWIRE_TESTS "Build the tests" OFF)
option(SHARDWIRE_FUZZ "Build the libFuzzer targets, which need Clang" OFF)
option(SHARDWIRE_PYTHON "Build the native module of the Python package" OFF)
option(SHARDWIRE_WERROR "Treat warnings as errors" OFF)
set(SHARDWIRE_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/dependencies.cmake)
include(cmake/modules.cmake)

# A folder uses only those before it.
set(SHARDWIRE_FOLDERS core layout gpu net transport verbs ucx libfabric datapath
  endpoint registry engine capi tools)
foreach(folder IN LISTS SHARDWIRE_FOLDERS)
  add_subdirectory(${folder})
endforeach()

include(cmake/library.cmake)

if(SHARDWIRE_PYTHON)
  add_subdirectory(python)
endif()

if(PROJECT_IS_TOP_LEVEL)
  add_subdirectory(benchmarks)
  include(cmake/debian_package.cmake)
endif()

if(SHARDWIRE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

if(SHARDWIRE_FUZZ)
  add_subdirectory(tests/fuzz)
endif()
