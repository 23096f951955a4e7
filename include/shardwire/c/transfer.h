/* A post, get, fetch, pull or stage that runs in the background. */
#pragma once

#include "shardwire/c/reports.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A call in the background, like a `Handle` in C++. Destroying it cancels the call. */
typedef struct shardwire_transfer shardwire_transfer;

/* Whether the transfer ends, well or badly, within `timeout` seconds. It goes on either way. */
SHARDWIRE_API shardwire_status shardwire_transfer_done(const shardwire_transfer* transfer,
                                                       double timeout, bool* done);
/* Readable once the transfer has ended. Neither read nor close it. */
SHARDWIRE_API shardwire_status shardwire_transfer_fd(const shardwire_transfer* transfer, int* fd);
/* Calls `callback` once the transfer has ended: on its thread, or here if it already has. The
 * callback may destroy the transfer. */
SHARDWIRE_API shardwire_status shardwire_transfer_on_done(shardwire_transfer* transfer,
                                                          void (*callback)(void* context),
                                                          void* context);
/* Waits for the end, which the call's timeout bounds, and returns the transfer's status. */
SHARDWIRE_API shardwire_status shardwire_transfer_wait(shardwire_transfer* transfer,
                                                       shardwire_report* report);
/* Returns once the transfer has ended. Waiting then tells how. */
SHARDWIRE_API void shardwire_transfer_cancel(shardwire_transfer* transfer);
/* Cancels it, unless it has ended. */
SHARDWIRE_API void shardwire_transfer_destroy(shardwire_transfer* transfer);

#ifdef __cplusplus
}
#endif
