/* What a lowered collective calls. Success has to be claimed, so a callback that is interrupted counts as failed. */
#include "transport.h"
#include <string.h>

int fmm_copy(void *to, const void *from, int64_t bytes) { return bytes && to != from && !memmove(to, from, bytes); }

int fmm_gather_start(fractalmm_transport *transport, int64_t chunk, void *pieces, int64_t stride, int64_t bytes) {
  if (transport->status == 0) transport->status = -1, transport->start(transport, chunk, pieces, stride, bytes);
  return transport->status;
}

int fmm_swap(fractalmm_transport *transport, int64_t chunk, int64_t to, const void *data, int64_t bytes, int64_t from,
             void *into, int64_t room) {
  if (transport->status == 0) transport->status = -1, transport->swap(transport, chunk, to, data, bytes, from, into, room);
  return transport->status;
}

int fmm_overlap(fractalmm_transport *transport) {
  if (transport->status == 0 && transport->overlap) transport->status = -1, transport->overlap(transport);
  return transport->status;
}

/* How many chunks have arrived, or 0 after a failure. */
int64_t fmm_wait(fractalmm_transport *transport, int64_t chunk) {
  transport->arrived = chunk + 1;
  if (transport->status == 0) transport->status = -1, transport->wait(transport, chunk);
  return transport->status ? 0 : transport->arrived;
}

/* A kernel's functions can return only zero. One that has no ranks refuses its arguments through the status here. */
int fmm_refuse(fractalmm_transport *transport) { return transport->status = 1, 0; }
