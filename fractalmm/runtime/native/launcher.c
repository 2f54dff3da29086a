/* Queues a call's work on its stream, through the driver's functions. After a failure, it queues no more. */
#include "launcher.h"

#include <string.h>

enum { PROGRAMMATIC_STREAM_SERIALIZATION = 6, BYTES = 0, L2_PROMOTION_256B = 3 };
#define SWIZZLE(bytes) ((bytes) / 64 + 1)

int64_t fmm_multiprocessors(launcher *l) { return l->multiprocessors; }

int64_t fmm_clusters(launcher *l, int32_t kernel, int64_t size) { return l->clusters[kernel][size - 1]; }

int fmm_push_size(launcher *l, int64_t size) { return l->values[l->count++] = size, 0; }

int fmm_push_address(launcher *l, void *address) { return fmm_push_size(l, (int64_t)address); }

/* Of an array of bytes, to be copied in swizzled boxes that are 32, 64 or 128 bytes wide. */
int fmm_push_map(launcher *l, void *address, int64_t row_bytes, int64_t rows, int32_t box_bytes, int32_t box_rows) {
  tensor_map map = {0};
  int64_t shape[] = {row_bytes, rows};
  int32_t box[] = {box_bytes, box_rows}, steps[] = {1, 1}, swizzle = SWIZZLE(box_bytes);
  if (!l->status) l->status = l->encode_map(&map, BYTES, 2, address, shape, shape, box, steps, 0, swizzle, L2_PROMOTION_256B, 0);
  memcpy(l->map, &map, sizeof map);
  return l->map_number = ++l->count, l->status;
}

/* A kernel's arguments are those pushed since the last launch. */
static void take_arguments(launcher *l, void **arguments) {
  for (; l->count > 0; l->count--) arguments[l->count - 1] = l->count == l->map_number ? l->map : &l->values[l->count - 1];
  l->map_number = 0;
}

static unsigned grid_of(int64_t blocks) { return blocks > INT32_MAX ? 0 : blocks; /* the driver refuses an empty grid */ }

int fmm_launch(launcher *l, int32_t kernel, int64_t blocks, int32_t threads, int32_t shared_bytes) {
  void *arguments[MOST_ARGUMENTS];
  take_arguments(l, arguments);
  if (!l->status) l->status = l->launch(l->kernels[kernel], grid_of(blocks), 1, 1, threads, 1, 1, shared_bytes, l->stream, arguments, 0);
  return l->status;
}

/* For a kernel that itself waits for those before it. A `persistent` one gets at most that many blocks a multiprocessor. */
int fmm_launch_early(launcher *l, int32_t kernel, int64_t blocks, int32_t threads, int32_t shared_bytes, int32_t cluster,
                     int32_t persistent) {
  void *arguments[MOST_ARGUMENTS];
  take_arguments(l, arguments);
  unsigned grid = grid_of(blocks), most = persistent * l->multiprocessors / cluster * cluster;
  attribute attributes[] = {{PROGRAMMATIC_STREAM_SERIALIZATION, {1}}, {CLUSTER_DIMENSION, {cluster, 1, 1}}};
  config how = {{most && most < grid ? most : grid, 1, 1}, {threads, 1, 1}, shared_bytes, l->stream, attributes, cluster > 1 ? 2 : 1};
  if (!l->status) l->status = l->launch_with(&how, l->kernels[kernel], arguments, 0);
  return l->status;
}

int fmm_queue_copy(launcher *l, void *to, const void *from, int64_t bytes) {
  if (!l->status && bytes && to != from) l->status = l->copy(to, from, bytes, l->stream);
  return l->status;
}
