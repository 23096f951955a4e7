find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
# From 3.12, nanobind uses the stable ABI if this target exists. FindPython makes it only from CMake
# 3.26, and on Linux it is just the headers. A wheel's build says for itself whether it wants it.
if(NOT TARGET Python::SABIModule AND (SKBUILD_SABI_COMPONENT OR NOT SKBUILD))
  add_library(Python::SABIModule ALIAS Python::Module)
endif()
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# nanobind's own sources are not held to this project's warnings.
get_directory_property(project_options COMPILE_OPTIONS)
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")

file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
# The domain keeps other nanobind modules, which may have another libstdc++, from our exceptions.
nanobind_add_module(_native STABLE_ABI NB_DOMAIN shardwire NB_SUPPRESS_WARNINGS PROTECT_STACK ${sources})
target_compile_options(_native PRIVATE ${project_options})
target_compile_definitions(_native PRIVATE SHARDWIRE_VERSION="${PROJECT_VERSION}")
target_link_libraries(_native PRIVATE shardwire_endpoint shardwire_engine)
# Only the module's entry point is exported, so nothing clashes with another extension's copy.
set(exports ${CMAKE_CURRENT_BINARY_DIR}/exports.map)
file(CONFIGURE OUTPUT ${exports} CONTENT "{ global: PyInit__native; local: *; };\n")
target_link_options(_native PRIVATE LINKER:--version-script=${exports})

if(SKBUILD)
  install(TARGETS _native LIBRARY DESTINATION shardwire COMPONENT python)
  # Among the wheel's scripts, auditwheel would put a stand-in that fails under pip's --user.
  install(TARGETS shardwire_command RUNTIME DESTINATION shardwire/bin COMPONENT python)

  # The wheel carries code of these libraries, and so their licences.
  set(licences DESTINATION ${SKBUILD_METADATA_DIR}/licenses COMPONENT python OPTIONAL)
  if(SHARDWIRE_CONDA_PREFIX)
    foreach(library IN ITEMS cli11 flatbuffers fmt openssl)
      install(DIRECTORY ${SHARDWIRE_CONDA_PREFIX}/licenses/${library} ${licences})
    endforeach()
    # The hosts' libstdc++ may be years older than this compiler's.
    target_link_options(_native PRIVATE -static-libstdc++)
    target_link_options(shardwire_command PRIVATE -static-libstdc++)
  else()
    foreach(library IN ITEMS cli11 flatbuffers fmt ssl)
      install(FILES /usr/share/doc/lib${library}-dev/copyright RENAME lib${library} ${licences})
    endforeach()
  endif()
  file(GLOB nanobind_licence ${nanobind_DIR}/../../nanobind-*.dist-info/licenses/LICENSE)
  install(FILES ${nanobind_licence} RENAME nanobind ${licences})
endif()
