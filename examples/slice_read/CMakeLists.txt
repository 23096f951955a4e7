cmake_minimum_required(VERSION 3.25)
project(slice_read LANGUAGES CXX)

find_package(shardwire 0.1 REQUIRED)
add_executable(slice_read main.cpp)
target_link_libraries(slice_read PRIVATE shardwire::shardwire)
