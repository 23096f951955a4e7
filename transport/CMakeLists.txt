shardwire_module(transport
  SOURCES copy_list.cpp local.cpp local_channel.cpp local_gpu.cpp process_memory.cpp
          region_table.cpp run_stream.cpp tcp.cpp tcp_serve.cpp
  USES shardwire_gpu shardwire_net)
