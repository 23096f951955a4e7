#pragma once

#include "shardwire/client.hpp"
#include "shardwire/endpoint.hpp"
#include "shardwire/error.hpp"
#include "shardwire/log.hpp"
#include "shardwire/quantize.hpp"
#include "shardwire/registry.hpp"
#include "shardwire/volume.hpp"
