#ifndef FRACTALMM_TRANSPORT_H
#define FRACTALMM_TRANSPORT_H
#include <stdint.h>

/* How a collective's kernel moves its data. A function that succeeds sets `status` to 0; one that fails leaves it. */
typedef struct fractalmm_transport {
  /* Begins an AllGather in place, as part of `chunk`: rank r's `bytes` bytes belong at `pieces + r * stride`. */
  void (*start)(struct fractalmm_transport *self, int64_t chunk, void *pieces, int64_t stride, int64_t bytes);
  /* Comes before arithmetic during which the transfers that have begun should go on. It may be null. */
  void (*overlap)(struct fractalmm_transport *self);
  /* Returns once `chunk` and those before it are complete. It may raise `arrived` if later chunks are too. */
  void (*wait)(struct fractalmm_transport *self, int64_t chunk);
  void *context;   /* yours */
  int64_t arrived; /* how many chunks; the kernel sets it to `chunk + 1` before each wait */
  int32_t status;  /* 0 at the start of a call */
  /* A sum across ranks calls this, and never `start`. It begins to send to one rank and to receive from another, as part
     of `chunk`. A side with no bytes is left out. Messages between two ranks must match in order. */
  void (*swap)(struct fractalmm_transport *self, int64_t chunk, int64_t to, const void *data, int64_t bytes, int64_t from,
               void *into, int64_t room);
} fractalmm_transport;
#endif
