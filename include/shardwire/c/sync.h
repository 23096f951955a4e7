/* Weight sync: trainers share a model, and workers subscribe to it. */
#pragma once

#include "shardwire/c/keys.h"

#ifdef __cplusplus
extern "C" {
#endif

/* One rank's part of a model, registered once and published many times. */
typedef struct shardwire_share shardwire_share;
/* Destinations bound to a shared model: planned once, pulled many times. */
typedef struct shardwire_subscription shardwire_subscription;

/* Where a provider puts its parts. */
typedef struct shardwire_part_list shardwire_part_list;
/* If this fails, so does the provider. */
SHARDWIRE_API shardwire_status shardwire_add_parts(shardwire_part_list* list,
                                                   const shardwire_part* parts, size_t count);

/* Publishes weights in block FP8, as in quantize.hpp. */
typedef struct shardwire_block_fp8 {
  size_t struct_size;
  const char* const* keys; /* Keys or shell patterns, and then NULL. By default, linear layers. */
  const char* const* exclude; /* Likewise. */
  int64_t block_rows;         /* By default 128. */
  int64_t block_columns;
  double eps;        /* By default 1e-4. */
  const char* scale; /* "float32" or "ue8m0". */
} shardwire_block_fp8;

/* The contexts of this and its group must last until the share is closed. */
typedef struct shardwire_share_options {
  size_t struct_size;
  int64_t rank;
  int64_t world_size; /* By default 1. */
  const char* run;
  const char* job;
  const char* dtype; /* Publishes floating tensors in this type. */
  /* Keys or shell patterns and their types in turn, and then NULL. "" keeps a tensor's own type. */
  const char* const* dtype_overrides;
  const shardwire_block_fp8* quantize;
  const shardwire_group* group; /* For `quantize`, if blocks straddle ranks. */
  double patience;              /* Seconds for which an update waits for readers. */
  int64_t max_snapshots;
  void* context;
  /* In place of fixed parts: gives them at once and at each publish, so that they may move. */
  shardwire_status (*provide)(void* context, shardwire_part_list* list);
  /* Is asked first. If it returns false, the provider's last parts still hold. */
  bool (*parts_changed)(void* context);
  bool copy;  /* Takes a snapshot at each publish. Otherwise the live memory is served. */
  bool delta; /* Sends readers only the elements that have changed. */
  bool digest;
  bool replace;
  char reserved[4];
} shardwire_share_options;

/* Takes `parts` or the option `provide`, not both. Clients see each part's key as "name/key" once
 * every rank has published. */
SHARDWIRE_API shardwire_status shardwire_share_create(shardwire_volume* volume, const char* name,
                                                      const shardwire_part* parts, size_t count,
                                                      const shardwire_share_options* options,
                                                      shardwire_share** share);
/* Offers the parts as `version`, which must rise. */
SHARDWIRE_API shardwire_status shardwire_share_publish(shardwire_share* share, uint64_t version,
                                                       const shardwire_call_options* options);
/* Once this returns, the live memory may be changed. */
SHARDWIRE_API shardwire_status shardwire_share_retract(shardwire_share* share);
/* Offers the last version again if the parts are provably as they were then. */
SHARDWIRE_API shardwire_status shardwire_share_restore(shardwire_share* share,
                                                       const shardwire_call_options* options,
                                                       bool* restored);
/* Retracts, calls `body`, then publishes. If `body` fails, it tries to restore. */
SHARDWIRE_API shardwire_status shardwire_share_update(shardwire_share* share, uint64_t version,
                                                      shardwire_status (*body)(void* context),
                                                      void* context,
                                                      const shardwire_call_options* options);
/* Fails as a publish would for the number. */
SHARDWIRE_API shardwire_status shardwire_share_check_version(const shardwire_share* share,
                                                             uint64_t version);
/* Waits until `readers` open subscriptions hold the last published version. */
SHARDWIRE_API shardwire_status shardwire_share_wait_pulled(shardwire_share* share, int64_t readers,
                                                           const shardwire_call_options* options);
/* The newest on offer. With none, `version` becomes 0. */
SHARDWIRE_API shardwire_status shardwire_share_version(const shardwire_share* share,
                                                       uint64_t* version, bool* has_version);
/* Whether changing any of these bytes takes a retract. */
SHARDWIRE_API shardwire_status shardwire_share_serves(const shardwire_share* share,
                                                      const void* data, size_t size, bool* serves);
/* Takes every version off offer, and lets go of the memory until the next publish. */
SHARDWIRE_API shardwire_status shardwire_share_release(shardwire_share* share);
/* Takes every version off offer, and leaves the run. Readers of the live memory get `patience` to
 * finish. */
SHARDWIRE_API void shardwire_share_close(shardwire_share* share);
SHARDWIRE_API void shardwire_share_destroy(shardwire_share* share);

/* The dtype and shape of a key's whole tensor, however it is sharded. */
typedef struct shardwire_key_type {
  size_t struct_size;
  const char* key; /* Without the share's name. */
  const char* dtype;
  size_t dims;
  const int64_t* shape;
} shardwire_key_type;

/* The context must last until the subscription is closed. */
typedef struct shardwire_subscribe_options {
  size_t struct_size;
  double patience;       /* With `reshare`: seconds to wait for readers of a version that ends. */
  int64_t staging_bytes; /* Caps the buffer for casts and staged parts. */
  void* context;
  /* As for a share, at each pull. */
  shardwire_status (*provide)(void* context, shardwire_part_list* list);
  bool (*parts_changed)(void* context);
  /* Is told the published keys when they are others than before. The provider is called next. */
  shardwire_status (*on_keys)(void* context, const shardwire_key_type* const* keys, size_t count);
  /* Is told the keys that are published and not read, once a pull has agreed on a version. */
  shardwire_status (*on_agreed)(void* context, const char* const* unread_keys, size_t count);
  shardwire_status (*before_write)(void* context);
  /* Takes a group of staged parts. Each has a `slice`, and a tensor in host memory. */
  shardwire_status (*load)(void* context, const shardwire_part* const* parts, size_t count);
  bool allow_missing; /* Not strict: a part with no source is left alone, and reported. */
  bool reshare;       /* Reads from other subscriptions that reshare, and serves them in turn. */
  bool cast;          /* A destination may be of another floating type than its key. */
  char reserved[5];
} shardwire_subscribe_options;

/* May come before the trainers do. */
SHARDWIRE_API shardwire_status shardwire_subscribe(shardwire_client* client, const char* name,
                                                   const shardwire_part* parts, size_t count,
                                                   const shardwire_subscribe_options* options,
                                                   shardwire_subscription** subscription);
/* Waits for a version, and reads it straight into the destinations. After a failure,
 * shardwire_error_partial tells whether they may be half written. */
SHARDWIRE_API shardwire_status shardwire_pull(shardwire_subscription* subscription,
                                              const shardwire_call_options* options,
                                              shardwire_report* report);
SHARDWIRE_API shardwire_status shardwire_pull_async(shardwire_subscription* subscription,
                                                    const shardwire_call_options* options,
                                                    shardwire_transfer** transfer);
/* Like a pull, but into a copy. The destinations stay as they are. */
SHARDWIRE_API shardwire_status shardwire_stage(shardwire_subscription* subscription,
                                               const shardwire_call_options* options,
                                               shardwire_report* report);
SHARDWIRE_API shardwire_status shardwire_stage_async(shardwire_subscription* subscription,
                                                     const shardwire_call_options* options,
                                                     shardwire_transfer** transfer);
/* Copies the staged version to the destinations. `version` may be NULL. */
SHARDWIRE_API shardwire_status shardwire_commit(shardwire_subscription* subscription,
                                                const shardwire_call_options* options,
                                                uint64_t* version);
/* The version in the destinations. With none, `version` becomes 0. */
SHARDWIRE_API shardwire_status shardwire_subscription_version(
    const shardwire_subscription* subscription, uint64_t* version, bool* has_version);
/* The version that a commit would write. With none, `version` becomes 0. */
SHARDWIRE_API shardwire_status shardwire_subscription_staged_version(
    const shardwire_subscription* subscription, uint64_t* version, bool* has_version);
/* The newest that all trainers have published, without waiting. With none, `version` becomes 0. */
SHARDWIRE_API shardwire_status shardwire_subscription_available(
    const shardwire_subscription* subscription, const shardwire_call_options* options,
    uint64_t* version, bool* has_version);
/* Whether it reshares any of these bytes, so that changing them takes a retract. */
SHARDWIRE_API shardwire_status shardwire_subscription_serves(
    const shardwire_subscription* subscription, const void* data, size_t size, bool* serves);
/* Stops resharing until the next pull. */
SHARDWIRE_API shardwire_status shardwire_subscription_retract(shardwire_subscription* subscription);
/* Cancels its pulls, and lets go of the memory until the next. It then holds no version. */
SHARDWIRE_API shardwire_status shardwire_subscription_release(shardwire_subscription* subscription);
/* The last pull or stage as a table. */
SHARDWIRE_API shardwire_status
shardwire_subscription_explain(const shardwire_subscription* subscription, shardwire_bytes** text);
/* Cancels its calls, waits for them, and lets go of the destinations. */
SHARDWIRE_API void shardwire_subscription_close(shardwire_subscription* subscription);
SHARDWIRE_API void shardwire_subscription_destroy(shardwire_subscription* subscription);

#ifdef __cplusplus
}
#endif
