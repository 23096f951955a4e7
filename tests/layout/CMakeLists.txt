shardwire_test(layout
  SOURCES copies_test.cpp overlap_test.cpp planner_test.cpp sample_test.cpp selection_test.cpp
    shard_index_test.cpp
  USES shardwire_layout shardwire_json)
