shardwire_module(layout USES shardwire_core)
