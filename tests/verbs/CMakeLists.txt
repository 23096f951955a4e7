add_subdirectory(double)

add_library(verbs_rig STATIC rig.cpp)
target_link_libraries(verbs_rig PUBLIC shardwire_verbs)

add_library(verbs_read_cases OBJECT read_cases.cpp)
target_link_libraries(verbs_read_cases PUBLIC verbs_rig GTest::gtest)
target_compile_options(verbs_read_cases PRIVATE -O0)

shardwire_test(verbs
  SOURCES choice_test.cpp fabric_test.cpp faults_test.cpp limits_test.cpp placement_test.cpp
    poller_test.cpp rails_test.cpp topology_test.cpp
  USES verbs_read_cases verbs_double test_support
  LABELS threads)
# A program of its own, since the CUDA driver counts its GPUs once.
shardwire_test(verbs_hosts
  SOURCES hosts_test.cpp
  USES verbs_rig verbs_double test_support
  LABELS threads)
shardwire_test(verbs_softroce
  SOURCES softroce_test.cpp
  USES verbs_read_cases test_support
  LABELS softroce)

# It replaces operator new, as the sanitizers do.
if(NOT SHARDWIRE_SANITIZE)
  add_executable(posting_bench posting_bench.cpp)
  target_link_libraries(posting_bench PRIVATE verbs_rig verbs_double)
  add_test(NAME verbs_requests_do_not_allocate COMMAND posting_bench 100)
endif()

# The command finds both doubles by their folders.
if(TARGET shardwire_cuda AND NOT SHARDWIRE_SANITIZE)
  set(doubles $<TARGET_FILE_DIR:verbs_double>:$<TARGET_FILE_DIR:cuda_double>)
  add_test(NAME doctor_shows_gpu_paths COMMAND shardwire_command doctor --transport verbs)
  set_tests_properties(doctor_shows_gpu_paths PROPERTIES
    ENVIRONMENT "LD_LIBRARY_PATH=${doubles};CUDA_DOUBLE=no_dmabuf"
    PASS_REGULAR_EXPRESSION "cuda:1 [^\n]*\n[^\n]*\n *verbs: nvidia-peermem, through mlx5_0")
endif()
