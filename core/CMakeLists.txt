shardwire_module(core USES ${SHARDWIRE_FMT} Threads::Threads)
# The casts are plain loops that only -O3 vectorises.
set_source_files_properties(tensor/convert.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
