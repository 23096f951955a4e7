set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

# Most of the compiler's time goes into headers, so sources are compiled joined.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 13)
endif()

# Designated initialisers leave most fields at their defaults on purpose.
add_compile_options(-Wall -Wextra -Wpedantic -Wno-missing-field-initializers)
# GCC 12 reports overlaps inside std::string that cannot happen (GCC bug 105329).
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-restrict>)
if(SHARDWIRE_WERROR)
  add_compile_options(-Werror)
endif()
if(SHARDWIRE_SANITIZE)
  add_compile_options(-fsanitize=${SHARDWIRE_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${SHARDWIRE_SANITIZE})
endif()

# Binutils 2.44 and later may come without it.
if(SHARDWIRE_PREFER_GOLD)
  include(CheckLinkerFlag)
  check_linker_flag(CXX -fuse-ld=gold SHARDWIRE_HAS_GOLD)
  if(SHARDWIRE_HAS_GOLD)
    string(APPEND CMAKE_EXE_LINKER_FLAGS " -fuse-ld=gold")
  endif()
endif()

# Boost.JSON's own code. Debian's static build of it cannot go into a shared library, and a shared
# build would be one more thing to deploy.
file(CONFIGURE OUTPUT boost_json.cpp CONTENT "#include <boost/json/src.hpp>\n")
add_library(shardwire_json STATIC ${PROJECT_BINARY_DIR}/boost_json.cpp)
target_link_libraries(shardwire_json PUBLIC Boost::headers)

set(SHARDWIRE_GENERATED ${PROJECT_BINARY_DIR}/generated)
add_custom_target(shardwire_schemas)

# One folder as the static library shardwire_NAME, from its SOURCES or else all that it and its
# subfolders have. A schema x.fbs becomes "NAME/x_generated.h".
function(shardwire_module name)
  cmake_parse_arguments(ARG "" "" "SOURCES;SCHEMAS;USES" ${ARGN})
  set(target shardwire_${name})
  if(NOT ARG_SOURCES)
    file(GLOB_RECURSE ARG_SOURCES CONFIGURE_DEPENDS *.cpp)
    list(FILTER ARG_SOURCES EXCLUDE REGEX "/main.cpp$")
  endif()
  add_library(${target} STATIC ${ARG_SOURCES})
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(${target} PUBLIC ${ARG_USES})
  if(NOT ARG_SCHEMAS)
    return()
  endif()

  foreach(schema IN LISTS ARG_SCHEMAS)
    cmake_path(GET schema STEM stem)
    set(header ${SHARDWIRE_GENERATED}/${name}/${stem}_generated.h)
    add_custom_command(OUTPUT ${header}
      COMMAND ${FLATC} --cpp --scoped-enums --gen-object-api --reflect-types
              -I ${PROJECT_SOURCE_DIR} --keep-prefix
              --cpp-include net/rpc/unaligned_lists.hpp ${CMAKE_CURRENT_SOURCE_DIR}/${schema}
      COMMAND ${CMAKE_COMMAND} -E copy_if_different ${stem}_generated.h ${header}
      DEPENDS ${schema} ${PROJECT_SOURCE_DIR}/net/ids.fbs)
    list(APPEND headers ${header})
  endforeach()
  add_custom_target(${target}_schemas DEPENDS ${headers})
  add_dependencies(${target} ${target}_schemas)
  add_dependencies(shardwire_schemas ${target}_schemas)
  target_include_directories(${target} SYSTEM PUBLIC ${SHARDWIRE_GENERATED}
                             ${FLATBUFFERS_INCLUDE_DIR})
endfunction()
