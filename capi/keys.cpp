// Put and get, for C.

#include <utility>
#include <vector>

#include "capi/handles.hpp"
#include "capi/options.hpp"
#include "capi/parts.hpp"
#include "capi/reports.hpp"
#include "core/limits.hpp"

namespace shardwire::capi {
namespace {

PutOptions put_options(const shardwire_call_options* given) {
  const shardwire_call_options options = read_struct(given);
  return {options.version != nullptr ? std::optional(*options.version) : std::nullopt,
          !options.in_place, timeout_of(options), streams_of(options), options.digest};
}

std::span<const std::byte> stored_bytes(const Part& part) {
  const TensorView& tensor = part.tensor;
  if (!tensor.strides.empty() || !std::holds_alternative<Whole>(part.slice)) {
    invalid("'{}' is bytes, so it must have no strides and no slice", part.key);
  }
  return array_of(static_cast<const std::byte*>(tensor.data), tensor.num_bytes(), "data");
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

void shardwire_registry_close(shardwire_registry* registry) {
  close_object(registry);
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
    Volume& owner = required(volume, "volume").object;
    std::vector<Part> tensors;
    std::vector<std::shared_ptr<void>> owners_of_values;
    std::map<std::string, std::span<const std::byte>> values;
    for (const shardwire_part& given : read_parts(parts, count)) {
      Part part = to_part(given);
      if (!given.is_bytes) {
        tensors.push_back(std::move(part));
      } else if (values.emplace(part.key, stored_bytes(part)).second) {
        owners_of_values.push_back(std::move(part.tensor.owner));
      } else {
        invalid("the bytes '{}' are given twice", part.key);
      }
    }
    owner.put_batch(tensors, put_options(options), values);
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
    chosen.listen = optional_text(given.listen);
    if (given.failover_after != 0) chosen.failover_after = Seconds(given.failover_after);
    result =
        new shardwire_client{Client(required_text(registry_address, "registry_address"), chosen)};
  });
}

shardwire_status shardwire_get(shardwire_client* client, const shardwire_part* parts, size_t count,
                               const shardwire_call_options* options, shardwire_report* report) {
  return guarded([&] {
    const ReportOutput result(report);
    Client& reader = required(client, "client").object;
    result.fill(reader.get_batch(to_parts(parts, count), read_options(read_struct(options))));
  });
}

shardwire_status shardwire_get_async(shardwire_client* client, const shardwire_part* parts,
                                     size_t count, const shardwire_call_options* options,
                                     shardwire_transfer** transfer) {
  return guarded([&] {
    auto& result = required(transfer, "transfer");
    Client& reader = required(client, "client").object;
    result = new shardwire_transfer{
        reader.get_batch_async(to_parts(parts, count), read_options(read_struct(options)))};
  });
}

shardwire_status shardwire_fetch(shardwire_client* client, const shardwire_part* parts,
                                 size_t count, const shardwire_call_options* options,
                                 const shardwire_values** values, shardwire_report* report) {
  return guarded([&] {
    auto& result = required(values, "values");
    const ReportOutput output(report);
    Client& reader = required(client, "client").object;
    Fetched fetched = reader.fetch(to_requests(parts, count), read_options(read_struct(options)));
    result = hand_over(std::move(fetched.values), values_to_c);
    output.fill(std::move(fetched.report));
  });
}

shardwire_status shardwire_fetch_async(shardwire_client* client, const shardwire_part* parts,
                                       size_t count, const shardwire_call_options* options,
                                       shardwire_transfer** transfer) {
  return guarded([&] {
    auto& result = required(transfer, "transfer");
    Client& reader = required(client, "client").object;
    result = new shardwire_transfer{
        reader.fetch_async(to_requests(parts, count), read_options(read_struct(options)))};
  });
}

shardwire_status shardwire_get_bytes(shardwire_client* client, const char* key,
                                     const shardwire_call_options* options,
                                     shardwire_bytes** value) {
  return guarded([&] {
    auto& result = required(value, "value");
    Client& reader = required(client, "client").object;
    const auto bytes =
        reader.get_bytes(required_text(key, "key"), read_options(read_struct(options)));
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
    for (const std::string& key : reader.keys(optional_text(prefix), timeout)) {
      joined.append(key).push_back('\0');
    }
    result = new shardwire_bytes{std::move(joined)};
  });
}

shardwire_status shardwire_num_keys(shardwire_client* client, const shardwire_call_options* options,
                                    size_t* count) {
  return guarded([&] {
    size_t& result = required(count, "count");
    result = required(client, "client").object.num_keys(timeout_of(read_struct(options)));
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

void shardwire_client_close(shardwire_client* client) {
  close_object(client);
}

void shardwire_client_destroy(shardwire_client* client) {
  destroy(client);
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace shardwire::capi
