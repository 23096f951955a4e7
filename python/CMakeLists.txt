find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# nanobind's own sources are not held to this project's warnings.
get_directory_property(project_options COMPILE_OPTIONS)
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")

file(GLOB sources CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(_native NB_SUPPRESS_WARNINGS PROTECT_STACK ${sources})
target_compile_options(_native PRIVATE ${project_options})
target_compile_definitions(_native PRIVATE SHARDWIRE_VERSION="${PROJECT_VERSION}")
target_link_libraries(_native PRIVATE shardwire_endpoint shardwire_engine)
# Only the module's entry point is exported, so nothing clashes with another extension's copy.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)

if(SKBUILD)
  install(TARGETS _native LIBRARY DESTINATION shardwire COMPONENT python)
  # Among the wheel's scripts, auditwheel would put a stand-in that fails under pip's --user.
  install(TARGETS shardwire_command RUNTIME DESTINATION shardwire/bin COMPONENT python)

  # The wheel carries code of these libraries, and so their licences.
  set(licences DESTINATION ${SKBUILD_METADATA_DIR}/licenses COMPONENT python OPTIONAL)
  foreach(library IN ITEMS cli11 flatbuffers fmt ssl)
    install(FILES /usr/share/doc/lib${library}-dev/copyright RENAME lib${library} ${licences})
  endforeach()
  file(GLOB nanobind_licence ${nanobind_DIR}/../../nanobind-*.dist-info/licenses/LICENSE)
  install(FILES ${nanobind_licence} RENAME nanobind ${licences})
endif()
