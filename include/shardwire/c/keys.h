/* Registries, volumes and clients, with put and get. */
#pragma once

#include "shardwire/c/options.h"
#include "shardwire/c/parts.h"
#include "shardwire/c/transfer.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The embedded directory. It says who holds what, and holds no tensor data. */
typedef struct shardwire_registry shardwire_registry;
/* Offers this process's tensors to clients. The data stays in this process. */
typedef struct shardwire_volume shardwire_volume;
/* Looks keys up in the registry, and reads slices of them from volumes. */
typedef struct shardwire_client shardwire_client;

/* An output: the caller sets `struct_size`. */
typedef struct shardwire_key_info {
  size_t struct_size;
  char dtype[32];
  size_t dims;
  int64_t shape[64];
  uint64_t version;
  bool is_bytes;
  char reserved[7];
} shardwire_key_info;

/* What a fetch has read, in the order of its parts. */
typedef struct shardwire_values {
  size_t struct_size;
  const shardwire_tensor* const* tensors;
  size_t count;
} shardwire_values;

/* Starts to serve in the background. Of the options, it uses `listen` and `token`. */
SHARDWIRE_API shardwire_status shardwire_registry_create(const shardwire_options* options,
                                                         shardwire_registry** registry);
/* What volumes and clients dial. Valid until the registry is destroyed. */
SHARDWIRE_API const char* shardwire_registry_address(const shardwire_registry* registry);
SHARDWIRE_API void shardwire_registry_close(shardwire_registry* registry);
SHARDWIRE_API void shardwire_registry_destroy(shardwire_registry* registry);

/* Connects to the registry at HOST:PORT or `etcd://HOST:PORT`, and starts to listen for readers. */
SHARDWIRE_API shardwire_status shardwire_volume_create(const char* registry_address,
                                                       const shardwire_options* options,
                                                       shardwire_volume** volume);
/* The HOST:PORT at which it serves readers. Valid until the volume is destroyed. */
SHARDWIRE_API const char* shardwire_volume_address(const shardwire_volume* volume);
/* Checks every part before it publishes any. */
SHARDWIRE_API shardwire_status shardwire_put(shardwire_volume* volume, const shardwire_part* parts,
                                             size_t count, const shardwire_call_options* options);
/* Offers a value that is no tensor, for shardwire_get_bytes. */
SHARDWIRE_API shardwire_status shardwire_put_bytes(shardwire_volume* volume, const char* key,
                                                   const void* data, size_t size,
                                                   const shardwire_call_options* options);
/* Like shardwire_allocate_tensor, but in volume memory: the fastest source to serve in place. */
SHARDWIRE_API shardwire_status shardwire_volume_empty(shardwire_volume* volume, const char* dtype,
                                                      size_t dims, const int64_t* shape,
                                                      const char* device,
                                                      const shardwire_tensor** tensor);
/* Withdraws everything, and closes its shares. Reads that have not finished fail. */
SHARDWIRE_API void shardwire_volume_close(shardwire_volume* volume);
/* Its keys go with it. Closes its shares, whose handles still have to be destroyed. */
SHARDWIRE_API void shardwire_volume_destroy(shardwire_volume* volume);

/* Connects to the registry at HOST:PORT or `etcd://HOST:PORT`. Fails at once if nothing listens. */
SHARDWIRE_API shardwire_status shardwire_client_create(const char* registry_address,
                                                       const shardwire_options* options,
                                                       shardwire_client** client);
/* Fills the parts' tensors. */
SHARDWIRE_API shardwire_status shardwire_get(shardwire_client* client, const shardwire_part* parts,
                                             size_t count, const shardwire_call_options* options,
                                             shardwire_report* report);
/* Starts a get in the background. The tensors are in use until the transfer has ended. */
SHARDWIRE_API shardwire_status shardwire_get_async(shardwire_client* client,
                                                   const shardwire_part* parts, size_t count,
                                                   const shardwire_call_options* options,
                                                   shardwire_transfer** transfer);
/* Like a get, but makes a new tensor for each part that has neither `data` nor `dtype`, and tells
 * each key's version. */
SHARDWIRE_API shardwire_status shardwire_fetch(shardwire_client* client,
                                               const shardwire_part* parts, size_t count,
                                               const shardwire_call_options* options,
                                               const shardwire_values** values,
                                               shardwire_report* report);
/* Starts a fetch in the background. shardwire_transfer_values gives its result. */
SHARDWIRE_API shardwire_status shardwire_fetch_async(shardwire_client* client,
                                                     const shardwire_part* parts, size_t count,
                                                     const shardwire_call_options* options,
                                                     shardwire_transfer** transfer);
/* Waits for a transfer that shardwire_fetch_async has started. */
SHARDWIRE_API shardwire_status shardwire_transfer_values(shardwire_transfer* transfer,
                                                         const shardwire_values** values);
/* Frees the tensors that the fetch has made. */
SHARDWIRE_API void shardwire_values_destroy(const shardwire_values* values);
/* Fails with SHARDWIRE_INVALID_ARGUMENT if the key is a tensor. The caller destroys `value`. */
SHARDWIRE_API shardwire_status shardwire_get_bytes(shardwire_client* client, const char* key,
                                                   const shardwire_call_options* options,
                                                   shardwire_bytes** value);
/* Fails unless the key can be read. */
SHARDWIRE_API shardwire_status shardwire_info(shardwire_client* client, const char* key,
                                              const shardwire_call_options* options,
                                              shardwire_key_info* info);
/* Waits until the key can be read, at `min_version` or later. `info` may be NULL. */
SHARDWIRE_API shardwire_status shardwire_wait(shardwire_client* client, const char* key,
                                              uint64_t min_version,
                                              const shardwire_call_options* options,
                                              shardwire_key_info* info);
/* Whether the key can be read. */
SHARDWIRE_API shardwire_status shardwire_exists(shardwire_client* client, const char* key,
                                                const shardwire_call_options* options,
                                                bool* exists);
/* Those that start with `prefix` and can be read, in order. Each ends with a NUL, which the size
 * counts. */
SHARDWIRE_API shardwire_status shardwire_keys(shardwire_client* client, const char* prefix,
                                              const shardwire_call_options* options,
                                              shardwire_bytes** keys);
/* Counts only those that can be read. */
SHARDWIRE_API shardwire_status shardwire_num_keys(shardwire_client* client,
                                                  const shardwire_call_options* options,
                                                  size_t* count);
/* `existed` may be NULL. */
SHARDWIRE_API shardwire_status shardwire_delete_key(shardwire_client* client, const char* key,
                                                    const shardwire_call_options* options,
                                                    bool* existed);
/* Cancels the calls in progress and waits for them. Closes its subscriptions too. */
SHARDWIRE_API void shardwire_client_close(shardwire_client* client);
/* Closes its subscriptions, whose handles still have to be destroyed. */
SHARDWIRE_API void shardwire_client_destroy(shardwire_client* client);

#ifdef __cplusplus
}
#endif
