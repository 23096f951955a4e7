# ./dev sets this when it takes packages from conda-forge. A build folder keeps what it first found.
set(SHARDWIRE_CONDA_PREFIX "$ENV{SHARDWIRE_CONDA_PREFIX}" CACHE PATH "The environment that ./dev made")
if(DEFINED ENV{SHARDWIRE_PACKAGES} AND NOT SHARDWIRE_CONDA_PREFIX STREQUAL "$ENV{SHARDWIRE_CONDA_PREFIX}")
  message(FATAL_ERROR "${CMAKE_BINARY_DIR} was made with other packages; remove it")
endif()

set(SHARDWIRE_FMT fmt::fmt)
if(SHARDWIRE_CONDA_PREFIX)
  # The host's headers and libraries do not go with the environment's glibc.
  list(APPEND CMAKE_IGNORE_PREFIX_PATH / /usr /usr/local)
  # With this compiler's default, LD_LIBRARY_PATH could not choose another driver library.
  add_link_options(LINKER:--enable-new-dtags)
  # The shared fmt would bring a second libstdc++ into the wheel.
  set(SHARDWIRE_FMT fmt::fmt-header-only)
endif()

# What every build needs. pip hides most of a build's output, so one message names all that is missing.
find_package(Threads REQUIRED)
find_package(fmt QUIET)
if(fmt_VERSION VERSION_GREATER_EQUAL 12)
  # Without this, <fmt/core.h> no longer has fmt::format.
  set_property(TARGET fmt::fmt APPEND PROPERTY INTERFACE_COMPILE_DEFINITIONS FMT_DEPRECATED_HEAVY_CORE)
endif()
find_package(OpenSSL QUIET COMPONENTS Crypto SSL)
find_package(Boost 1.81 CONFIG QUIET)
find_package(CLI11 CONFIG QUIET)
find_program(FLATC flatc)
find_path(FLATBUFFERS_INCLUDE_DIR flatbuffers/flatbuffers.h)
# Only the header: the library is loaded at run time.
find_path(IBVERBS_INCLUDE_DIR infiniband/verbs.h)

block(SCOPE_FOR VARIABLES)
  set(results fmt_FOUND OpenSSL_FOUND Boost_FOUND CLI11_FOUND FLATC FLATBUFFERS_INCLUDE_DIR
              IBVERBS_INCLUDE_DIR)
  set(packages libfmt-dev libssl-dev libboost1.81-dev libcli11-dev flatbuffers-compiler
               libflatbuffers-dev libibverbs-dev)
  set(missing "")
  foreach(result package IN ZIP_LISTS results packages)
    if(NOT ${result})
      string(APPEND missing " ${package}")
    endif()
  endforeach()
  if(missing)
    message(FATAL_ERROR "shardwire needs libraries that are missing. On Debian 12, run:\n"
                        "  apt-get install${missing}\n"
                        "On any system, `./dev run COMMAND` in a checkout supplies them.")
  endif()
endblock()
