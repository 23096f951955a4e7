shardwire_module(layout
  SOURCES bounded_sum.cpp copies.cpp coverage.cpp digest.cpp host_copy.cpp line_copy.cpp merge.cpp
          mesh.cpp notation.cpp overlap.cpp planner.cpp run_cursor.cpp sample.cpp selection.cpp
          tiling.cpp
  USES shardwire_core)
