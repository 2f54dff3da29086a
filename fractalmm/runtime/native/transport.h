#ifndef FRACTALMM_TRANSPORT_H
#define FRACTALMM_TRANSPORT_H
#include <stdint.h>

/* How an AllGather kernel moves its data. A function that succeeds sets `status` to 0; one that fails leaves it. */
typedef struct fractalmm_transport {
  /* Begins an AllGather in place, as part of `chunk`: rank r's `bytes` bytes belong at `pieces + r * stride`. */
  void (*start)(struct fractalmm_transport *self, int64_t chunk, void *pieces, int64_t stride, int64_t bytes);
  /* Follows the last `start` when arithmetic comes next, during which the transfers should go on. It may be null. */
  void (*overlap)(struct fractalmm_transport *self);
  /* Returns once all of `chunk` has arrived. It may raise `arrived` if later chunks have arrived too. */
  void (*wait)(struct fractalmm_transport *self, int64_t chunk);
  void *context;   /* yours */
  int64_t arrived; /* how many chunks; the kernel sets it to `chunk + 1` before each wait */
  int32_t status;  /* 0 at the start of a call */
} fractalmm_transport;
#endif
