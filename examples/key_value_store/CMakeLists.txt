cmake_minimum_required(VERSION 3.25)
project(key_value_store LANGUAGES CXX)

find_package(shardwire 0.1 REQUIRED)
add_executable(key_value_store main.cpp)
target_link_libraries(key_value_store PRIVATE shardwire::shardwire)
