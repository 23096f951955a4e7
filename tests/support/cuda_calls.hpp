#pragma once

#include <dlfcn.h>

#include "gpu/driver.hpp"
#include "tests/support/gpu.hpp"

// Any call of cuda.h, as an application makes it. It throws unless the call succeeds.
#define SHARDWIRE_QUOTED(text) #text
#define CUDA_CALL(name, ...)                                                               \
  ::shardwire::gpu::check(                                                                 \
      reinterpret_cast<decltype(&(name))>(                                                 \
          ::dlsym(::shardwire::test::load_driver(), SHARDWIRE_QUOTED(name)))(__VA_ARGS__), \
      #name)
