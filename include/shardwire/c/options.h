/* The options of objects and of calls. */
#pragma once

#include "shardwire/c/base.h"

#ifdef __cplusplus
extern "C" {
#endif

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
  double spin;      /* For an endpoint: seconds for which a thread polls before it sleeps. */
} shardwire_options;

/* A CUDA stream, and the number of its GPU. A NULL handle is that GPU's legacy default stream. */
typedef struct shardwire_stream {
  int device;
  void* handle; /* A cudaStream_t. */
} shardwire_stream;

/* The collectives of ranks that pull or quantise together. Those that are not needed may be NULL.
 * A pull calls them on its own thread, which for `_async` is one of the library's. */
typedef struct shardwire_group {
  size_t struct_size;
  size_t size; /* How many ranks an all-gather reaches. */
  void* context;
  /* For a share with `quantize`: replaces each number by the largest that any rank has there. */
  shardwire_status (*all_reduce_max)(void* context, int32_t* numbers, size_t count);
  /* For a pull: fills `all` with the `count` numbers of each rank, in the order of the ranks. */
  shardwire_status (*all_gather)(void* context, const int64_t* mine, size_t count, int64_t* all);
  /* In its place, three that do not wait, so that a timeout or a cancel can end the pull. The first
   * copies `mine`, and names the collective in `pending`. The second fills `all` and sets `done`
   * once it has ended. The third is called once for each that has started, perhaps before it has
   * ended. The other ranks still need it then. */
  shardwire_status (*start_all_gather)(void* context, const int64_t* mine, size_t count,
                                       void** pending);
  shardwire_status (*test_all_gather)(void* context, void* pending, int64_t* all, bool* done);
  void (*drop_all_gather)(void* context, void* pending);
} shardwire_group;

/* For each call that may wait, which ignores the fields that do not concern it. */
typedef struct shardwire_call_options {
  size_t struct_size;
  double timeout; /* In seconds. As 0 means the default of 300, pass 1e-9 for no time at all. */
  /* Those that still use the memory. On a GPU with none named, the call waits for all work. */
  const shardwire_stream* streams;
  size_t stream_count;
  const char* method; /* Prepare: as in shardwire_options. */
  const void* notify; /* Post and run: unless NULL, it reaches the peer after the data. */
  size_t notify_size;
  /* Put: by default a whole tensor replaces the newest version. Pull: exactly this one. Waiting for
   * readers: this or a later one, and not the last that was published. */
  const uint64_t* version;
  bool in_place; /* Put: serve the memory itself, which must then not change. */
  bool digest;   /* Put: take digests now, so that `verify` notices any later change. */
  bool verify;   /* Get and pull: compare what has landed with digests from its owners. */
  bool newer;    /* Pull, which includes stage: wait for a version that is not held. */
  bool whole;    /* Pull: read even the bytes that are held. */
  bool poll; /* Pull: read a version that is ready and wait for no other. It has no `timeout`. */
  bool without_keys; /* Survey: leave `keys` empty, which is faster for a large job. */
  char reserved[1];
  uint64_t min_version;         /* Pull. */
  const shardwire_group* group; /* Pull: all its ranks take one version, or all fail. */
  const char* memory;           /* Stage: "device", "host" or "pinned". */
  /* Get and pull: is told the useful bytes so far, and their total. */
  shardwire_status (*progress)(void* context, uint64_t bytes, uint64_t total);
  void* context;
} shardwire_call_options;

#ifdef __cplusplus
}
#endif
