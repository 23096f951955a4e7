add_subdirectory(double)

add_library(verbs_rig STATIC rig.cpp)
target_link_libraries(verbs_rig PUBLIC shardwire_verbs)

add_library(verbs_read_cases OBJECT read_cases.cpp)
target_link_libraries(verbs_read_cases PUBLIC verbs_rig GTest::gtest)
target_compile_options(verbs_read_cases PRIVATE -O0)

shardwire_test(verbs
  SOURCES choice_test.cpp fabric_test.cpp faults_test.cpp limits_test.cpp
  USES verbs_read_cases verbs_double
  LABELS threads)
shardwire_test(verbs_softroce SOURCES softroce_test.cpp USES verbs_read_cases LABELS softroce)
