# The GPU's tests use the fixture too.
add_library(quantize_fixture STATIC fixture.cpp)
target_link_libraries(quantize_fixture PUBLIC test_support GTest::gtest)
shardwire_test(quantize SOURCES kernels_test.cpp shares_test.cpp USES quantize_fixture LABELS threads)
