shardwire_module(core
  SOURCES fail.cpp log.cpp mapping.cpp parsing.cpp printable.cpp random.cpp text.cpp
          concurrency/call.cpp concurrency/deadline.cpp concurrency/reentry.cpp concurrency/task.cpp
          concurrency/thread.cpp concurrency/thread_pool.cpp
          metrics/meters.cpp metrics/prometheus.cpp metrics/report.cpp
          tensor/convert.cpp tensor/device.cpp tensor/dtype.cpp tensor/tensor.cpp
  USES fmt::fmt Threads::Threads)
# The casts are plain loops that only -O3 vectorises.
set_source_files_properties(tensor/convert.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
