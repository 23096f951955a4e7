/* What a registry knows. survey.hpp describes the fields. */
#pragma once

#include "shardwire/c/keys.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The slice of a key that one volume holds. */
typedef struct shardwire_shard_info {
  size_t struct_size;
  const char* volume;
  const char* slice;
  size_t dims;
  const int64_t* local_shape;
} shardwire_shard_info;

/* A key's whole tensor in one version, and the shards that make it up. */
typedef struct shardwire_listed_key {
  size_t struct_size;
  const char* key;
  const char* dtype;
  size_t dims;
  const int64_t* shape;
  uint64_t version;
  const shardwire_shard_info* const* shards;
  size_t shard_count;
  const char* missing; /* Why the key cannot be read yet. Empty if it can. */
  const char* memory_format;
  bool requires_grad;
  bool pinned;
  bool is_bytes;
  char reserved[5];
} shardwire_listed_key;

/* What one version of one key lacks. */
typedef struct shardwire_gap {
  size_t struct_size;
  const char* key;
  uint64_t version;
  size_t dims;
  const int64_t* shape;
  const shardwire_slice* const* regions; /* Boxes. */
  size_t region_count;
  const char* conflict;
} shardwire_gap;

/* A version that some rank of a run offers, and what it still lacks. */
typedef struct shardwire_version_info {
  size_t struct_size;
  uint64_t version;
  const int64_t* missing_ranks;
  size_t missing_rank_count;
  const int64_t* passed_ranks;
  size_t passed_rank_count;
  const shardwire_gap* const* gaps;
  size_t gap_count;
  bool complete;
  char reserved[7];
} shardwire_version_info;

/* One trainer of a run. */
typedef struct shardwire_rank_info {
  size_t struct_size;
  int64_t rank;
  const char* volume;
  const uint64_t* versions;
  size_t version_count;
} shardwire_rank_info;

/* One start of a training job: the ranks whose shares belong together. */
typedef struct shardwire_run_info {
  size_t struct_size;
  const char* id;
  const char* name;
  const char* state; /* "current", "diminished", "incomplete" or "superseded". */
  int64_t world_size;
  uint64_t keys;
  uint64_t bytes;
  const shardwire_rank_info* const* ranks;
  size_t rank_count;
  const int64_t* absent_ranks;
  size_t absent_rank_count;
  const shardwire_version_info* const* versions; /* Newest first. */
  size_t version_count;
} shardwire_run_info;

/* A name that is shared, and its runs. */
typedef struct shardwire_model_info {
  size_t struct_size;
  const char* name;
  const shardwire_run_info* const* runs;
  size_t run_count;
} shardwire_model_info;

/* A volume that the registry lists, and the process that it is in. */
typedef struct shardwire_volume_info {
  size_t struct_size;
  const char* id;
  const char* address;
  const char* host;
  int64_t pid;
  uint64_t shards;
  uint64_t bytes;
} shardwire_volume_info;

/* A subscription. */
typedef struct shardwire_reader_info {
  size_t struct_size;
  const char* id;
  const char* model;
  const char* client;
  const char* host;
  int64_t pid;
  const uint64_t* version; /* NULL until it has pulled. */
  const char* run;
  const char* reshares_at;
  const uint64_t* offers; /* NULL unless it serves a version. */
  bool connected;
  char reserved[7];
} shardwire_reader_info;

/* Who holds and who reads what under a prefix, as the registry knows it. */
typedef struct shardwire_survey {
  size_t struct_size;
  const shardwire_model_info* const* models;
  size_t model_count;
  const shardwire_volume_info* const* volumes;
  size_t volume_count;
  const shardwire_reader_info* const* readers;
  size_t reader_count;
  const shardwire_listed_key* const* keys;
  size_t key_count;
  const shardwire_gap* const* incomplete_puts;
  size_t incomplete_put_count;
} shardwire_survey;

/* All that `prefix` concerns, from one look-up. NULL stands for "". */
SHARDWIRE_API shardwire_status shardwire_take_survey(shardwire_client* client, const char* prefix,
                                                     const shardwire_call_options* options,
                                                     const shardwire_survey** survey);
/* A survey with only `keys`: all that start with `prefix`, incomplete ones too, in order. */
SHARDWIRE_API shardwire_status shardwire_list(shardwire_client* client, const char* prefix,
                                              const shardwire_call_options* options,
                                              const shardwire_survey** survey);
SHARDWIRE_API void shardwire_survey_destroy(const shardwire_survey* survey);

#ifdef __cplusplus
}
#endif
