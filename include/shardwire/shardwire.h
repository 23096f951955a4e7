/* The C interface: put and get through a registry, and the Endpoint that needs none.
 *
 * - Any thread may make any call. No call throws, and none changes its outputs when it fails.
 * - A struct that starts with `struct_size` may grow in later releases. Set that field to its
 *   sizeof and zero the rest: zero is each option's default. NULL options are all defaults.
 *   The other structs never change, and nor do the numbers of the enums.
 * - Every handle is destroyed once, in any order, when no call is using it. NULL is ignored.
 *   To end the calls of other threads first, use `_close`, after which all calls fail.
 * - Memory may be the host's or a GPU's. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "shardwire/export.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Of the library that is loaded, such as "0.1.0". */
SHARDWIRE_API const char* shardwire_version(void);

/* Errors */

typedef enum shardwire_status {
  SHARDWIRE_OK = 0,
  SHARDWIRE_INVALID_ARGUMENT = 1,
  SHARDWIRE_KEY_NOT_FOUND = 2,
  SHARDWIRE_INCOMPLETE = 3, /* The key exists, but its shards leave a gap. */
  SHARDWIRE_TIMEOUT = 4,
  SHARDWIRE_PEER_LOST = 5,
  SHARDWIRE_VERSION_REVOKED = 6, /* The owner took the memory back, or closed the region. */
  SHARDWIRE_AUTH_FAILED = 7,
  SHARDWIRE_UNSUPPORTED = 8,
  SHARDWIRE_LIMIT_EXCEEDED = 9,
  SHARDWIRE_CANCELLED = 10,
  SHARDWIRE_SYSTEM = 11,
  SHARDWIRE_VERIFY_FAILED = 12
} shardwire_status;

/* The message of this thread's last failure, valid until its next. */
SHARDWIRE_API const char* shardwire_error_message(void);
/* Whether that failure may have left the destination partly written. */
SHARDWIRE_API bool shardwire_error_partial(void);
/* Such as "Timeout". Later releases may add statuses. */
SHARDWIRE_API const char* shardwire_status_name(int status);

/* What both layers share */

/* For each `_create`, which ignores the fields that do not concern it. */
typedef struct shardwire_options {
  size_t struct_size;
  const char* transports; /* Such as "verbs,tcp". By default, those that work here. */
  const char* devices;    /* RDMA devices, such as "mlx5_0,mlx5_1". */
  const char* token;      /* By default SHARDWIRE_TOKEN, or else the user's token file. */
  const char* listen;     /* HOST:PORT. A registry's and an endpoint's default is loopback. */
  const char* method;     /* For a client: "auto", "direct", "span" or "pack". */
  int64_t staging_bytes;
  int64_t notification_bytes;
  double patience;       /* For a volume: seconds to wait for readers of a key put in place. */
  double failover_after; /* For a client: seconds of silence before a replica takes over. */
  bool require_gpu_direct;
  char reserved[7]; /* Zero, so that later fields can go here. */
} shardwire_options;

typedef struct shardwire_stream {
  int device;
  void* handle; /* A cudaStream_t. */
} shardwire_stream;

/* For each call that moves bytes, which ignores the fields that do not concern it. */
typedef struct shardwire_call_options {
  size_t struct_size;
  double timeout; /* In seconds. As 0 means the default of 300, pass 1e-9 for no time at all. */
  /* Those that still use the memory. On a GPU with none named, the call waits for all work. */
  const shardwire_stream* streams;
  size_t stream_count;
  const char* method; /* Prepare: as in shardwire_options. */
  const void* notify; /* Post and run: unless NULL, it reaches the peer after the data. */
  size_t notify_size;
  const uint64_t* version; /* Put: by default a whole tensor replaces the newest version. */
  bool in_place;           /* Put: serve the memory itself, which must then not change. */
  bool digest;             /* Put: take digests now, so that `verify` notices any later change. */
  bool verify;             /* Get: compare what has landed with digests from its owners. */
  char reserved[5];
} shardwire_call_options;

/* An output: the caller sets `struct_size`, or passes NULL. */
typedef struct shardwire_report {
  size_t struct_size;
  char transport[32];
  char method[32];
  uint64_t useful_bytes;
  uint64_t wire_bytes;
  uint64_t operations;
  uint64_t staging_bytes;
  uint64_t version;
  double plan_seconds;
  double transfer_seconds;
  uint64_t failovers;
} shardwire_report;

/* Bytes that the library hands over. A NUL follows them. */
typedef struct shardwire_bytes shardwire_bytes;
SHARDWIRE_API const char* shardwire_bytes_data(const shardwire_bytes* bytes);
SHARDWIRE_API size_t shardwire_bytes_size(const shardwire_bytes* bytes);
SHARDWIRE_API void shardwire_bytes_destroy(shardwire_bytes* bytes);

/* Put and get */

typedef struct shardwire_registry shardwire_registry;
typedef struct shardwire_volume shardwire_volume;
typedef struct shardwire_client shardwire_client;

/* Says that a tensor is a box of a key. Each array has `dims` numbers. */
typedef struct shardwire_part {
  size_t struct_size;
  const char* key;
  void* data;
  const char* dtype; /* PyTorch's name, such as "bfloat16". dtype.hpp lists the types. */
  size_t dims;
  const int64_t* shape;
  const int64_t* strides;      /* In elements. NULL means row-major. */
  const int64_t* offsets;      /* Of the box. NULL means the whole key. */
  const int64_t* global_shape; /* Putting a box needs it. A get checks it, unless it is NULL. */
} shardwire_part;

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

SHARDWIRE_API shardwire_status shardwire_registry_create(const shardwire_options* options,
                                                         shardwire_registry** registry);
SHARDWIRE_API const char* shardwire_registry_address(const shardwire_registry* registry);
SHARDWIRE_API void shardwire_registry_destroy(shardwire_registry* registry);

SHARDWIRE_API shardwire_status shardwire_volume_create(const char* registry_address,
                                                       const shardwire_options* options,
                                                       shardwire_volume** volume);
SHARDWIRE_API const char* shardwire_volume_address(const shardwire_volume* volume);
/* Checks every part before it publishes any. */
SHARDWIRE_API shardwire_status shardwire_put(shardwire_volume* volume, const shardwire_part* parts,
                                             size_t count, const shardwire_call_options* options);
SHARDWIRE_API shardwire_status shardwire_put_bytes(shardwire_volume* volume, const char* key,
                                                   const void* data, size_t size,
                                                   const shardwire_call_options* options);
SHARDWIRE_API void shardwire_volume_close(shardwire_volume* volume);
/* Its keys go with it. */
SHARDWIRE_API void shardwire_volume_destroy(shardwire_volume* volume);

SHARDWIRE_API shardwire_status shardwire_client_create(const char* registry_address,
                                                       const shardwire_options* options,
                                                       shardwire_client** client);
/* Fills the parts' tensors. */
SHARDWIRE_API shardwire_status shardwire_get(shardwire_client* client, const shardwire_part* parts,
                                             size_t count, const shardwire_call_options* options,
                                             shardwire_report* report);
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
/* `existed` may be NULL. */
SHARDWIRE_API shardwire_status shardwire_delete_key(shardwire_client* client, const char* key,
                                                    const shardwire_call_options* options,
                                                    bool* existed);
SHARDWIRE_API void shardwire_client_close(shardwire_client* client);
SHARDWIRE_API void shardwire_client_destroy(shardwire_client* client);

/* The endpoint. The comments in endpoint.hpp hold here too. */

typedef struct shardwire_endpoint shardwire_endpoint;
typedef struct shardwire_region shardwire_region;
typedef struct shardwire_remote_region shardwire_remote_region;
typedef struct shardwire_batch shardwire_batch;
typedef struct shardwire_transfer shardwire_transfer;

enum {
  SHARDWIRE_REGION_WRITABLE = 1, /* Admits peers' writes. */
  SHARDWIRE_REGION_CONSTANT = 2  /* The memory is only ever a source. */
};

typedef struct shardwire_loop {
  int64_t count;
  int64_t source_stride;
  int64_t destination_stride;
} shardwire_loop;

/* Nested loops, outermost first, around one run. With none it is a byte range. All is in bytes.
 * The source is `remote` in a read, and `local` in a write. */
typedef struct shardwire_copy {
  const shardwire_region* local;
  const shardwire_remote_region* remote;
  int64_t source_offset;
  int64_t destination_offset;
  int64_t run_length;
  const shardwire_loop* loops;
  size_t loop_count;
} shardwire_copy;

SHARDWIRE_API shardwire_status shardwire_endpoint_create(const shardwire_options* options,
                                                         shardwire_endpoint** endpoint);
SHARDWIRE_API const char* shardwire_endpoint_address(const shardwire_endpoint* endpoint);
SHARDWIRE_API void shardwire_endpoint_close(shardwire_endpoint* endpoint);
/* Closes its regions and batches, whose handles still have to be destroyed. */
SHARDWIRE_API void shardwire_endpoint_destroy(shardwire_endpoint* endpoint);

SHARDWIRE_API shardwire_status shardwire_register_memory(shardwire_endpoint* endpoint, void* data,
                                                         size_t size, unsigned flags,
                                                         shardwire_region** region);
SHARDWIRE_API shardwire_status shardwire_region_descriptor(const shardwire_region* region,
                                                           shardwire_bytes** descriptor);
/* Closes the batches that use it. Once this returns, the memory may be freed. */
SHARDWIRE_API void shardwire_region_destroy(shardwire_region* region);

SHARDWIRE_API shardwire_status shardwire_import_region(shardwire_endpoint* endpoint,
                                                       const void* descriptor, size_t size,
                                                       shardwire_remote_region** remote);
SHARDWIRE_API size_t shardwire_remote_region_size(const shardwire_remote_region* remote);
SHARDWIRE_API bool shardwire_remote_region_writable(const shardwire_remote_region* remote);
SHARDWIRE_API const char* shardwire_remote_region_address(const shardwire_remote_region* remote);
/* Batches that were prepared with it keep working. */
SHARDWIRE_API void shardwire_remote_region_destroy(shardwire_remote_region* remote);

/* All remote regions are of one peer. */
SHARDWIRE_API shardwire_status shardwire_prepare_read(shardwire_endpoint* endpoint,
                                                      const shardwire_copy* copies, size_t count,
                                                      const shardwire_call_options* options,
                                                      shardwire_batch** batch);
SHARDWIRE_API shardwire_status shardwire_prepare_write(shardwire_endpoint* endpoint,
                                                       const shardwire_copy* copies, size_t count,
                                                       const shardwire_call_options* options,
                                                       shardwire_batch** batch);
/* Starts a transfer in the background, any number of times. */
SHARDWIRE_API shardwire_status shardwire_batch_post(shardwire_batch* batch,
                                                    const shardwire_call_options* options,
                                                    shardwire_transfer** transfer);
/* Carries one out on this thread. */
SHARDWIRE_API shardwire_status shardwire_batch_run(shardwire_batch* batch,
                                                   const shardwire_call_options* options,
                                                   shardwire_report* report);
/* Cancels its transfers. */
SHARDWIRE_API void shardwire_batch_destroy(shardwire_batch* batch);

/* Whether the transfer ends, well or badly, within `timeout` seconds. It goes on either way. */
SHARDWIRE_API shardwire_status shardwire_transfer_done(const shardwire_transfer* transfer,
                                                       double timeout, bool* done);
/* Readable once the transfer has ended. Neither read nor close it. */
SHARDWIRE_API shardwire_status shardwire_transfer_fd(const shardwire_transfer* transfer, int* fd);
/* Waits for the end, which the post's timeout bounds, and returns the transfer's status. */
SHARDWIRE_API shardwire_status shardwire_transfer_wait(shardwire_transfer* transfer,
                                                       shardwire_report* report);
/* Returns once the transfer has ended. Waiting then tells how. */
SHARDWIRE_API void shardwire_transfer_cancel(shardwire_transfer* transfer);
/* Cancels it, unless it has ended. */
SHARDWIRE_API void shardwire_transfer_destroy(shardwire_transfer* transfer);

/* A notification with no transfer, to the endpoint at `address`. */
SHARDWIRE_API shardwire_status shardwire_notify(shardwire_endpoint* endpoint, const char* address,
                                                const void* message, size_t size,
                                                const shardwire_call_options* options);
/* Takes the oldest notification, waiting up to `timeout` seconds. If there is none, the outputs
 * become NULL. `sender`, an endpoint's address, need not be asked for. */
SHARDWIRE_API shardwire_status shardwire_take_notification(shardwire_endpoint* endpoint,
                                                           double timeout,
                                                           shardwire_bytes** message,
                                                           shardwire_bytes** sender);
/* Readable while a notification waits. Neither read nor close it. */
SHARDWIRE_API int shardwire_notification_fd(const shardwire_endpoint* endpoint);

/* Metrics and logs. The comments in metrics.hpp and log.hpp hold here too. */

/* The metrics of any number of objects, for one scrape. */
typedef struct shardwire_metrics shardwire_metrics;

SHARDWIRE_API shardwire_status shardwire_metrics_create(shardwire_metrics** metrics);
/* These add an object's metrics as they are now. `labels` is NULL, or names and values in turn and
 * then NULL. */
SHARDWIRE_API shardwire_status shardwire_registry_metrics(const shardwire_registry* registry,
                                                          const char* const* labels,
                                                          shardwire_metrics* metrics);
SHARDWIRE_API shardwire_status shardwire_volume_metrics(const shardwire_volume* volume,
                                                        const char* const* labels,
                                                        shardwire_metrics* metrics);
SHARDWIRE_API shardwire_status shardwire_client_metrics(const shardwire_client* client,
                                                        const char* const* labels,
                                                        shardwire_metrics* metrics);
SHARDWIRE_API shardwire_status shardwire_endpoint_metrics(const shardwire_endpoint* endpoint,
                                                          const char* const* labels,
                                                          shardwire_metrics* metrics);
/* In Prometheus's text format. */
SHARDWIRE_API shardwire_status shardwire_prometheus_text(const shardwire_metrics* metrics,
                                                         shardwire_bytes** text);
SHARDWIRE_API void shardwire_metrics_destroy(shardwire_metrics* metrics);

typedef enum shardwire_log_level {
  SHARDWIRE_LOG_DEBUG = 0,
  SHARDWIRE_LOG_INFO = 1,
  SHARDWIRE_LOG_WARNING = 2
} shardwire_log_level;

/* The message is valid until the handler returns. */
typedef void (*shardwire_log_handler)(void* context, shardwire_log_level level,
                                      const char* message);
/* NULL removes the handler. Once this returns, the context before it may be freed. */
SHARDWIRE_API shardwire_status shardwire_set_log_handler(shardwire_log_handler handler,
                                                         void* context);

#ifdef __cplusplus
}
#endif
