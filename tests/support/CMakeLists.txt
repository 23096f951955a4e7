add_library(test_support STATIC peer_process.cpp tensors.cpp)
target_link_libraries(test_support PUBLIC shardwire_engine)

add_executable(test_peer peer_main.cpp)
target_link_libraries(test_peer PRIVATE test_support)
