/* The endpoint: reads, writes and notifications, with no registry. */
#pragma once

#include "shardwire/c/options.h"
#include "shardwire/c/transfer.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Moves bytes to and from its peers, with no registry, keys or versions. */
typedef struct shardwire_endpoint shardwire_endpoint;
/* Registered memory of this process. */
typedef struct shardwire_region shardwire_region;
/* A peer's region, as its descriptor tells of it. */
typedef struct shardwire_remote_region shardwire_remote_region;
/* Copies to or from one peer, checked and planned once, and posted any number of times. */
typedef struct shardwire_batch shardwire_batch;

/* The `flags` of shardwire_register_memory. */
enum {
  SHARDWIRE_REGION_WRITABLE = 1, /* Admits peers' writes. */
  SHARDWIRE_REGION_CONSTANT = 2  /* The memory is only ever a source. */
};

/* Repeats all that is inside it `count` times, each time one stride further on at either end. */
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
/* The HOST:PORT that peers give to shardwire_notify. Valid until the endpoint is destroyed. */
SHARDWIRE_API const char* shardwire_endpoint_address(const shardwire_endpoint* endpoint);
SHARDWIRE_API void shardwire_endpoint_close(shardwire_endpoint* endpoint);
/* Closes its regions and batches, whose handles still have to be destroyed. */
SHARDWIRE_API void shardwire_endpoint_destroy(shardwire_endpoint* endpoint);

/* Peers that get the region's descriptor may read the memory. Keep it alive until the region is
 * closed. */
SHARDWIRE_API shardwire_status shardwire_register_memory(shardwire_endpoint* endpoint, void* data,
                                                         size_t size, unsigned flags,
                                                         shardwire_region** region);
/* Opaque bytes for a peer's shardwire_import_region. The caller destroys them. */
SHARDWIRE_API shardwire_status shardwire_region_descriptor(const shardwire_region* region,
                                                           shardwire_bytes** descriptor);
SHARDWIRE_API size_t shardwire_region_size(const shardwire_region* region);
SHARDWIRE_API bool shardwire_region_writable(const shardwire_region* region);
/* Once this returns, nothing writes to the memory and no read of it succeeds. */
SHARDWIRE_API void shardwire_region_close(shardwire_region* region);
/* Closes the batches that use it. Once this returns, the memory may be freed. */
SHARDWIRE_API void shardwire_region_destroy(shardwire_region* region);

/* Refuses a damaged descriptor. It does not contact the peer, so a stale one fails later. */
SHARDWIRE_API shardwire_status shardwire_import_region(shardwire_endpoint* endpoint,
                                                       const void* descriptor, size_t size,
                                                       shardwire_remote_region** remote);
SHARDWIRE_API size_t shardwire_remote_region_size(const shardwire_remote_region* remote);
SHARDWIRE_API bool shardwire_remote_region_writable(const shardwire_remote_region* remote);
/* That of its owner's endpoint. Valid until `remote` is destroyed. */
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
/* Cancels its transfers and waits for them. */
SHARDWIRE_API void shardwire_batch_close(shardwire_batch* batch);
/* Cancels its transfers. */
SHARDWIRE_API void shardwire_batch_destroy(shardwire_batch* batch);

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

#ifdef __cplusplus
}
#endif
