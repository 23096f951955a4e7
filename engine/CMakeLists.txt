shardwire_module(engine SCHEMAS records/records.fbs USES shardwire_datapath shardwire_registry)
