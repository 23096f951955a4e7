shardwire_test(endpoint
  SOURCES allocations.cpp direct_post_test.cpp endpoint_test.cpp queue_test.cpp wake_up_test.cpp
    ../datapath/process_reads.cpp
  USES shardwire_endpoint test_support
  LABELS softroce threads)

# The same cases once more, with the double in the place of libibverbs.
add_dependencies(endpoint_test verbs_double)
add_test(NAME endpoint_on_double COMMAND endpoint_test --gtest_brief=1 --gtest_filter=*/verbs)
set_tests_properties(endpoint_on_double PROPERTIES LABELS threads TIMEOUT 600 ENVIRONMENT
  "SHARDWIRE_TOKEN=test-token;SHARDWIRE_TEST_RDMA=1;LD_LIBRARY_PATH=$<TARGET_FILE_DIR:verbs_double>")

# And a queue's cases on a system that forbids process_vm_readv, where all data takes the ring.
add_test(NAME endpoint_on_ring COMMAND endpoint_test --gtest_brief=1 --gtest_filter=*OneQueue*/local)
set_tests_properties(endpoint_on_ring PROPERTIES LABELS threads TIMEOUT 600 ENVIRONMENT
  "SHARDWIRE_TOKEN=test-token;SHARDWIRE_TEST_DENY_PROCESS_READS=1")
