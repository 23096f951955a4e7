/* The release, errors and bytes. */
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

/* What a call returns. After a failure, shardwire_error_message says more. */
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
/* For a callback to return: makes `message` this thread's last failure, and returns `status`,
 * or SHARDWIRE_SYSTEM if that is no failure. */
SHARDWIRE_API shardwire_status shardwire_fail(int status, const char* message);

/* Bytes that the library hands over. A NUL follows them. */
typedef struct shardwire_bytes shardwire_bytes;
/* Valid until `bytes` is destroyed. */
SHARDWIRE_API const char* shardwire_bytes_data(const shardwire_bytes* bytes);
/* Without the NUL that follows them. */
SHARDWIRE_API size_t shardwire_bytes_size(const shardwire_bytes* bytes);
SHARDWIRE_API void shardwire_bytes_destroy(shardwire_bytes* bytes);

#ifdef __cplusplus
}
#endif
