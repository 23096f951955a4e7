/* Tensors, slices, and the parts that join them to keys. */
#pragma once

#include "shardwire/c/base.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The values of a slice's `kind`. */
enum {
  SHARDWIRE_SLICE_WHOLE = 0,
  SHARDWIRE_SLICE_BOX = 1,
  SHARDWIRE_SLICE_MESH = 2, /* What one rank holds of a tensor that is spread as a DTensor is. */
  SHARDWIRE_SLICE_FLAT = 3  /* A range of the tensor flattened in row-major order. */
};

/* The fields of the other kinds must be zero. */
typedef struct shardwire_slice {
  size_t struct_size;
  int kind;
  char reserved[4];
  size_t dims;            /* Of the key. */
  const int64_t* offsets; /* Box: this and the next have `dims` numbers. */
  const int64_t* shape;
  size_t mesh_dims; /* Mesh: the length of the next three. */
  const int64_t* mesh;
  const char* const* placements; /* Such as "R", "S(0)" and "SS(0,2)". */
  const int64_t* coordinate;
  int64_t start; /* Flat: elements [start, stop). */
  int64_t stop;
} shardwire_slice;

/* The shape of the tensor that holds the slice. `shape` needs room for the slice's `dims` numbers,
 * or for one if it is flat. */
SHARDWIRE_API shardwire_status shardwire_local_shape(const shardwire_slice* slice,
                                                     const int64_t* global_shape, int64_t* shape,
                                                     size_t* dims);
/* In bytes. An element of a packed type holds several values. */
SHARDWIRE_API shardwire_status shardwire_element_size(const char* dtype, size_t* size);
/* The number of the GPU on which the memory lies, or -1 for the host. */
SHARDWIRE_API shardwire_status shardwire_device_of(const void* data, int* device);

/* A count of references to a tensor's memory. The library calls `retain` when it takes a part, and
 * `release` once for each such call, on any thread, when it no longer uses the memory. */
typedef struct shardwire_owner {
  void* context;
  void (*retain)(void* context);
  void (*release)(void* context);
} shardwire_owner;

/* The words in which a framework keeps track of a tensor, as in tensor.hpp. */
typedef struct shardwire_tracking {
  size_t struct_size;
  const void* const* storage;
  const void* storage_data;
  int64_t storage_bytes;
  uint32_t* storage_writes;
  uint32_t* tensor_writes;
} shardwire_tracking;

/* Says that a tensor is a slice of a key. Each array has `dims` numbers. */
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
  /* In place of `offsets`, a slice of any kind. `global_shape` then has the slice's `dims`. */
  const shardwire_slice* slice;
  const shardwire_owner* owner; /* Without one, the caller keeps the memory alive. */
  const shardwire_tracking* tracking;
  /* Published with the tensor, as are `requires_grad` and `pinned`: "contiguous", "channels_last"
   * or "preserve". */
  const char* memory_format;
  const char* device; /* Fetch: where a new tensor is made, such as "cuda:1". NULL is the host. */
  const char* fallback_key; /* Subscribe: what to read if the source lacks `key`. */
  bool requires_grad;
  bool pinned;
  bool is_bytes;    /* Put: store this row-major tensor as shardwire_put_bytes would. */
  bool snapshot;    /* Share: copy it at each publish, since it changes outside an update. */
  bool temporary;   /* Share: copy it, since it was made for this one publish. */
  bool whole_layer; /* Subscribe: the parts include all of this one's layer. */
  bool staged;      /* Subscribe: it has no `data`, and its slice goes to `load`. */
  char reserved[1];
} shardwire_part;

/* A tensor that the library has made or filled. */
typedef struct shardwire_tensor {
  size_t struct_size;
  void* data;
  const char* dtype;
  size_t dims;
  const int64_t* shape;
  const int64_t* strides; /* NULL means row-major. */
  const char* memory_format;
  uint64_t version; /* The one that was fetched. */
  bool requires_grad;
  bool pinned;
  bool is_bytes;
  char reserved[5];
} shardwire_tensor;

/* A row-major tensor of zeros. `device` is as in a part. */
SHARDWIRE_API shardwire_status shardwire_allocate_tensor(const char* dtype, size_t dims,
                                                         const int64_t* shape, const char* device,
                                                         const shardwire_tensor** tensor);
/* Frees its memory too. Not for those of a shardwire_values. */
SHARDWIRE_API void shardwire_tensor_destroy(const shardwire_tensor* tensor);

#ifdef __cplusplus
}
#endif
