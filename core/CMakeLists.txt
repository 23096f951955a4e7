shardwire_module(core
  SOURCES convert.cpp deadline.cpp device.cpp dtype.cpp fail.cpp log.cpp mapping.cpp meters.cpp
          parsing.cpp printable.cpp prometheus.cpp random.cpp reentry.cpp report.cpp tensor.cpp
          text.cpp thread.cpp thread_pool.cpp
  USES fmt::fmt Threads::Threads)
# The casts are plain loops that only -O3 vectorises.
set_source_files_properties(convert.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
