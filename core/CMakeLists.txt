shardwire_module(core
  SOURCES deadline.cpp dtype.cpp fail.cpp log.cpp mapping.cpp random.cpp report.cpp tensor.cpp
          text.cpp thread.cpp
  USES fmt::fmt Threads::Threads)
