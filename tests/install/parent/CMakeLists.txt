# A project that builds shardwire as a part of itself.
cmake_minimum_required(VERSION 3.25)
project(parent LANGUAGES CXX)

add_subdirectory(${CHECKOUT} shardwire EXCLUDE_FROM_ALL)
add_executable(slice_read ${CHECKOUT}/examples/slice_read/main.cpp)
target_link_libraries(slice_read PRIVATE shardwire::shardwire)
