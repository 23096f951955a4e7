shardwire_test(datapath
  SOURCES data_path_test.cpp delta_test.cpp process_reads.cpp silence_test.cpp
  USES test_support
  LABELS threads)
shardwire_test(pages
  SOURCES freeing_test.cpp remap_test.cpp remap_watch_test.cpp
  USES test_support
  LABELS softroce threads)
add_dependencies(pages_test test_peer)
