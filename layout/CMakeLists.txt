shardwire_module(layout
  SOURCES bounded_sum.cpp copies.cpp digest.cpp host_copy.cpp line_copy.cpp mesh.cpp notation.cpp
          overlap.cpp run_cursor.cpp sample.cpp selection.cpp
          planning/coverage.cpp planning/merge.cpp planning/planner.cpp planning/tiling.cpp
  USES shardwire_core)
