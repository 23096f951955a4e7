/* An endpoint's queue, which moves a new list of blocks with each post. One thread at a time posts
 * and polls, and any may cancel or close. */
#pragma once

#include "shardwire/c/endpoint.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Moves blocks between local regions and regions of one peer, which were prepared once. */
typedef struct shardwire_queue shardwire_queue;

/* The limits of a queue, which hold for all its posts. The timeout is in seconds. */
typedef struct shardwire_queue_options {
  size_t struct_size;
  size_t depth;   /* The most posts whose completions are yet to be taken. By default 64. */
  double timeout; /* Of connecting, and of each post. */
} shardwire_queue_options;

/* The blocks of one post, in bytes. Each array has `count` numbers. */
typedef struct shardwire_blocks {
  size_t struct_size;
  size_t count;
  const int64_t* local_offsets;
  const int64_t* remote_offsets;
  const int64_t* lengths; /* If it is NULL, all have `length`. */
  int64_t length;
  const int64_t*
      local_regions; /* Indices into the queue's list. If NULL, all are `local_region`. */
  int64_t local_region;
  const int64_t* remote_regions; /* Likewise. */
  int64_t remote_region;
} shardwire_blocks;

/* How one post has ended. `post` is the number that its read or write gave. */
typedef struct shardwire_completion {
  uint64_t post;
  const char* message; /* Of a failure, or else empty. Valid until the queue's next poll. */
  shardwire_status status;
  bool partial; /* Whether a failure may have left the destination partly written. */
} shardwire_completion;

/* Connects. All remote regions are of one peer. Closing a local region closes the queue. */
SHARDWIRE_API shardwire_status shardwire_prepare_queue(
    shardwire_endpoint* endpoint, shardwire_region* const* local, size_t local_count,
    shardwire_remote_region* const* remote, size_t remote_count,
    const shardwire_queue_options* options, shardwire_queue** queue);
/* A post needs a poll or a wait to get on. Of the options, these two heed `notify` and `streams`.
 * With NULL `blocks`, a post is a notification alone. `post`, its number, may be NULL. */
SHARDWIRE_API shardwire_status shardwire_queue_read(shardwire_queue* queue,
                                                    const shardwire_blocks* blocks,
                                                    const shardwire_call_options* options,
                                                    uint64_t* post);
SHARDWIRE_API shardwire_status shardwire_queue_write(shardwire_queue* queue,
                                                     const shardwire_blocks* blocks,
                                                     const shardwire_call_options* options,
                                                     uint64_t* post);
/* Takes up to `capacity` completions, in the order of their posts. If posts are in progress and
 * none has ended, it waits up to `timeout` seconds. */
SHARDWIRE_API shardwire_status shardwire_queue_poll(shardwire_queue* queue, double timeout,
                                                    shardwire_completion* completions,
                                                    size_t capacity, size_t* count);
/* Takes completions until no post is left. Fails as the first of them that has failed. */
SHARDWIRE_API shardwire_status shardwire_queue_wait(shardwire_queue* queue);
/* Readable when a poll has work to do. Neither read nor close it. */
SHARDWIRE_API shardwire_status shardwire_queue_fd(shardwire_queue* queue, int* fd);
/* The transport that reaches the peer, such as "verbs". The caller destroys `name`. */
SHARDWIRE_API shardwire_status shardwire_queue_transport(const shardwire_queue* queue,
                                                         shardwire_bytes** name);
/* Ends all posts in progress. Their completions are then ready. */
SHARDWIRE_API void shardwire_queue_cancel(shardwire_queue* queue);
/* Cancels its posts, whose completions can still be taken. */
SHARDWIRE_API void shardwire_queue_close(shardwire_queue* queue);
SHARDWIRE_API void shardwire_queue_destroy(shardwire_queue* queue);

#ifdef __cplusplus
}
#endif
