shardwire_test(capi
  SOURCES capi_test.cpp compatibility_test.cpp monitoring_test.cpp queue_test.cpp survey_test.cpp
    sync_test.cpp
  USES shardwire_capi test_support LABELS threads)
