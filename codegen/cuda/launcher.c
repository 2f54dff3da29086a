/* Queues a call's work on its stream, through the driver's functions. After a failure, it queues no more. */
#include <stdint.h>

typedef struct {
  int (*launch)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **);
  int (*copy)(void *, const void *, uint64_t, void *);
  void **kernels;
  void *stream;
  int32_t status, count;
  int64_t values[24];
} launcher;

int fmm_push_size(launcher *l, int64_t size) { return l->values[l->count++] = size, 0; }

int fmm_push_address(launcher *l, void *address) { return fmm_push_size(l, (int64_t)address); }

/* The kernel's arguments are those pushed since the last launch. */
int fmm_launch(launcher *l, int32_t kernel, int64_t blocks, int32_t threads, int32_t shared_bytes) {
  void *arguments[24];
  for (; l->count > 0; l->count--) arguments[l->count - 1] = &l->values[l->count - 1];
  unsigned grid = blocks > INT32_MAX ? 0 : blocks; /* the driver refuses an empty grid */
  if (!l->status) l->status = l->launch(l->kernels[kernel], grid, 1, 1, threads, 1, 1, shared_bytes, l->stream, arguments, 0);
  return l->status;
}

int fmm_queue_copy(launcher *l, void *to, const void *from, int64_t bytes) {
  if (!l->status && bytes) l->status = l->copy(to, from, bytes, l->stream);
  return l->status;
}
