# What every build needs. pip hides most of a build's output, so one message names all that is missing.
find_package(Threads REQUIRED)
find_package(fmt QUIET)
find_package(OpenSSL QUIET COMPONENTS Crypto SSL)
set(Boost_USE_STATIC_LIBS ON)
find_package(Boost 1.81 CONFIG QUIET COMPONENTS json)
find_package(CLI11 CONFIG QUIET)
find_program(FLATC flatc)
find_path(FLATBUFFERS_INCLUDE_DIR flatbuffers/flatbuffers.h)
# Only the header: the library is loaded at run time.
find_path(IBVERBS_INCLUDE_DIR infiniband/verbs.h)

block(SCOPE_FOR VARIABLES)
  set(results fmt_FOUND OpenSSL_FOUND Boost_FOUND CLI11_FOUND FLATC FLATBUFFERS_INCLUDE_DIR
              IBVERBS_INCLUDE_DIR)
  set(packages libfmt-dev libssl-dev libboost-json1.81-dev libcli11-dev flatbuffers-compiler
               libflatbuffers-dev libibverbs-dev)
  set(missing "")
  foreach(result package IN ZIP_LISTS results packages)
    if(NOT ${result})
      string(APPEND missing " ${package}")
    endif()
  endforeach()
  if(missing)
    message(FATAL_ERROR "shardwire needs libraries that are missing. On Debian 12, run:\n"
                        "  apt-get install${missing}")
  endif()
endblock()
