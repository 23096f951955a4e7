#pragma once

#include <string>
#include <variant>

#include "shardwire/client.hpp"
#include "shardwire/endpoint.hpp"
#include "shardwire/registry.hpp"

// The handles that several files use.

struct shardwire_registry {
  shardwire::Registry object;
  std::string address = object.address();
};

struct shardwire_volume {
  shardwire::Volume object;
  std::string address = object.address();
};

struct shardwire_client {
  shardwire::Client object;
};

struct shardwire_endpoint {
  shardwire::Endpoint object;
  std::string address = object.address();
};

struct shardwire_region {
  shardwire::Region object;
};

struct shardwire_remote_region {
  shardwire::RemoteRegion object;
  std::string address = object.address();
};

struct shardwire_transfer {
  std::variant<shardwire::Handle<shardwire::Report>, shardwire::Handle<shardwire::Fetched>> handle;
};
