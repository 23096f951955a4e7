# Named as the real library, but in a folder of its own: only programs that link it ever find it.
add_library(verbs_double SHARED
  control.cpp devices.cpp engine.cpp events.cpp queue_pairs.cpp routes.cpp)
set_target_properties(verbs_double PROPERTIES
  OUTPUT_NAME ibverbs SOVERSION 1 CXX_VISIBILITY_PRESET default
  LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_include_directories(verbs_double PUBLIC ${PROJECT_SOURCE_DIR})
target_include_directories(verbs_double SYSTEM PUBLIC ${IBVERBS_INCLUDE_DIR})
target_link_libraries(verbs_double PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
