cmake_minimum_required(VERSION 3.25)
project(c_program LANGUAGES C)

find_package(shardwire 0.1 REQUIRED)
add_executable(c_program main.c)
target_link_libraries(c_program PRIVATE shardwire::shardwire)
