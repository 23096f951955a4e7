// Put and get, for C.

#include <utility>
#include <vector>

#include "capi/boundary.hpp"
#include "capi/monitoring.hpp"
#include "core/limits.hpp"
#include "shardwire/client.hpp"
#include "shardwire/registry.hpp"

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

namespace shardwire::capi {
namespace {

Part to_part(const shardwire_part& given) {
  if (given.dims > kMaxRank) invalid("a tensor may have {} dims, not {}", kMaxRank, given.dims);
  const auto numbers = [&](const std::int64_t* first, std::string_view name) {
    const auto all = array_of(first, given.dims, name);
    return Shape(all.begin(), all.end());
  };
  Part part{required_text(given.key, "key"),
            {given.data, parse_dtype(required_text(given.dtype, "dtype")),
             numbers(given.shape, "shape")}};
  if (given.strides != nullptr) part.tensor.strides = numbers(given.strides, "strides");
  if (given.offsets != nullptr) {
    part.slice = Slice{numbers(given.offsets, "offsets"), part.tensor.shape};
  }
  if (given.global_shape != nullptr)
    part.global_shape = numbers(given.global_shape, "global_shape");
  return part;
}

/// The array's elements are as far apart as the caller's release made them.
std::vector<Part> to_parts(const shardwire_part* first, std::size_t count) {
  if (count == 0) return {};
  const std::size_t step = checked_struct_size(&required(first, "parts"));
  std::vector<Part> parts;
  parts.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    const void* element = reinterpret_cast<const char*>(first) + (i * step);
    if (checked_struct_size(element) != step) invalid("the parts differ in their `struct_size`");
    parts.push_back(to_part(read_struct(static_cast<const shardwire_part*>(element))));
  }
  return parts;
}

PutOptions put_options(const shardwire_call_options* given) {
  const shardwire_call_options options = read_struct(given);
  return {options.version != nullptr ? std::optional(*options.version) : std::nullopt,
          !options.in_place, timeout_of(options), streams_of(options), options.digest};
}

ReadOptions read_options(const shardwire_call_options* given) {
  const shardwire_call_options options = read_struct(given);
  return {.timeout = timeout_of(options), .streams = streams_of(options), .verify = options.verify};
}

shardwire_key_info key_info_to_c(const KeyInfo& info) {
  shardwire_key_info result{.dims = info.shape.size(),
                            .version = info.version,
                            .is_bytes = info.kind == ValueKind::Bytes};
  static_assert(sizeof result.shape == kMaxRank * sizeof(std::int64_t));
  copy_text(to_string(info.dtype), result.dtype);
  std::ranges::copy(info.shape, result.shape);
  return result;
}

}  // namespace

// These are the header's functions, but inside a namespace GCC overlooks its SHARDWIRE_API.
#pragma GCC visibility push(default)
extern "C" {

shardwire_status shardwire_registry_create(const shardwire_options* options,
                                           shardwire_registry** registry) {
  return guarded([&] {
    auto& result = required(registry, "registry");
    const shardwire_options given = read_struct(options);
    RegistryOptions chosen{.token = transport_options(given).token};
    if (given.listen != nullptr) chosen.listen = given.listen;
    result = new shardwire_registry{Registry(chosen)};
  });
}

const char* shardwire_registry_address(const shardwire_registry* registry) {
  return registry != nullptr ? registry->address.c_str() : "";
}

shardwire_status shardwire_registry_metrics(const shardwire_registry* registry,
                                            const char* const* labels, shardwire_metrics* metrics) {
  return add_metrics(metrics, labels, [&](const Labels& given) {
    return required(registry, "registry").object.metrics(given);
  });
}

void shardwire_registry_destroy(shardwire_registry* registry) {
  destroy(registry);
}

shardwire_status shardwire_volume_create(const char* registry_address,
                                         const shardwire_options* options,
                                         shardwire_volume** volume) {
  return guarded([&] {
    auto& result = required(volume, "volume");
    const shardwire_options given = read_struct(options);
    VolumeOptions chosen{transport_options(given)};
    if (given.listen != nullptr) chosen.listen = given.listen;
    if (given.patience != 0) chosen.patience = Seconds(given.patience);
    result =
        new shardwire_volume{Volume(required_text(registry_address, "registry_address"), chosen)};
  });
}

const char* shardwire_volume_address(const shardwire_volume* volume) {
  return volume != nullptr ? volume->address.c_str() : "";
}

shardwire_status shardwire_put(shardwire_volume* volume, const shardwire_part* parts, size_t count,
                               const shardwire_call_options* options) {
  return guarded([&] {
    required(volume, "volume").object.put_batch(to_parts(parts, count), put_options(options));
  });
}

shardwire_status shardwire_put_bytes(shardwire_volume* volume, const char* key, const void* data,
                                     size_t size, const shardwire_call_options* options) {
  return guarded([&] {
    const auto value = array_of(static_cast<const std::byte*>(data), size, "data");
    required(volume, "volume")
        .object.put_bytes(required_text(key, "key"), value, put_options(options));
  });
}

shardwire_status shardwire_volume_metrics(const shardwire_volume* volume, const char* const* labels,
                                          shardwire_metrics* metrics) {
  return add_metrics(metrics, labels, [&](const Labels& given) {
    return required(volume, "volume").object.metrics(given);
  });
}

void shardwire_volume_close(shardwire_volume* volume) {
  close_object(volume);
}

void shardwire_volume_destroy(shardwire_volume* volume) {
  destroy(volume);
}

shardwire_status shardwire_client_create(const char* registry_address,
                                         const shardwire_options* options,
                                         shardwire_client** client) {
  return guarded([&] {
    auto& result = required(client, "client");
    const shardwire_options given = read_struct(options);
    ClientOptions chosen{transport_options(given), method_named(given.method)};
    if (given.failover_after != 0) chosen.failover_after = Seconds(given.failover_after);
    result =
        new shardwire_client{Client(required_text(registry_address, "registry_address"), chosen)};
  });
}

shardwire_status shardwire_get(shardwire_client* client, const shardwire_part* parts, size_t count,
                               const shardwire_call_options* options, shardwire_report* report) {
  return guarded([&] {
    const Output result(report);
    Client& reader = required(client, "client").object;
    result.fill(to_c(reader.get_batch(to_parts(parts, count), read_options(options))));
  });
}

shardwire_status shardwire_get_bytes(shardwire_client* client, const char* key,
                                     const shardwire_call_options* options,
                                     shardwire_bytes** value) {
  return guarded([&] {
    auto& result = required(value, "value");
    Client& reader = required(client, "client").object;
    const auto bytes = reader.get_bytes(required_text(key, "key"), read_options(options));
    result = new shardwire_bytes{std::string(view_of(bytes.data(), bytes.size(), "value"))};
  });
}

shardwire_status shardwire_info(shardwire_client* client, const char* key,
                                const shardwire_call_options* options, shardwire_key_info* info) {
  return guarded([&] {
    const Output result(info);
    Client& reader = required(client, "client").object;
    result.fill(
        key_info_to_c(reader.info(required_text(key, "key"), timeout_of(read_struct(options)))));
  });
}

shardwire_status shardwire_wait(shardwire_client* client, const char* key, uint64_t min_version,
                                const shardwire_call_options* options, shardwire_key_info* info) {
  return guarded([&] {
    const Output result(info);
    Client& reader = required(client, "client").object;
    result.fill(key_info_to_c(
        reader.wait(required_text(key, "key"), timeout_of(read_struct(options)), min_version)));
  });
}

shardwire_status shardwire_exists(shardwire_client* client, const char* key,
                                  const shardwire_call_options* options, bool* exists) {
  return guarded([&] {
    bool& result = required(exists, "exists");
    Client& reader = required(client, "client").object;
    result = reader.exists(required_text(key, "key"), timeout_of(read_struct(options)));
  });
}

shardwire_status shardwire_keys(shardwire_client* client, const char* prefix,
                                const shardwire_call_options* options, shardwire_bytes** keys) {
  return guarded([&] {
    auto& result = required(keys, "keys");
    Client& reader = required(client, "client").object;
    const Seconds timeout = timeout_of(read_struct(options));
    std::string joined;
    for (const std::string& key : reader.keys(prefix != nullptr ? prefix : "", timeout)) {
      joined.append(key).push_back('\0');
    }
    result = new shardwire_bytes{std::move(joined)};
  });
}

shardwire_status shardwire_delete_key(shardwire_client* client, const char* key,
                                      const shardwire_call_options* options, bool* existed) {
  return guarded([&] {
    Client& reader = required(client, "client").object;
    const bool deleted =
        reader.delete_key(required_text(key, "key"), timeout_of(read_struct(options)));
    if (existed != nullptr) *existed = deleted;
  });
}

shardwire_status shardwire_client_metrics(const shardwire_client* client, const char* const* labels,
                                          shardwire_metrics* metrics) {
  return add_metrics(metrics, labels, [&](const Labels& given) {
    return required(client, "client").object.metrics(given);
  });
}

void shardwire_client_close(shardwire_client* client) {
  close_object(client);
}

void shardwire_client_destroy(shardwire_client* client) {
  destroy(client);
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace shardwire::capi
