#include "entry.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { CACHE_LINE = 64, GPU_ALIGNMENT = 16 };
typedef int64_t W;
typedef int32_t (*RunWithWords)(W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W, W);

static _Thread_local char message[1024];
const char *fmm_message(void) { return message; }

int fmm_fail(int status, const char *format, ...) {
  va_list values;
  va_start(values, format), vsnprintf(message, sizeof message, format, values), va_end(values);
  return status;
}
#define REFUSE(reason) fmm_fail(FRACTALMM_ERR_PARAM_INVALID, reason)

static int64_t whole_lines(int64_t bytes) { return (bytes + CACHE_LINE - 1) & -CACHE_LINE; }

int64_t fmm_bytes(const Parameter *p, const Call *call) {
  int64_t m = call->m;
  if (p->whose == SHARE_OF_ROWS && call->ranks > 0) m = m / call->ranks + (call->rank < m % call->ranks);
  int64_t blocks = p->rows == 1 ? m : p->rows ? (m + p->rows - 1) / p->rows : 1;
  return blocks * p->bytes * (p->whose == EVERY_RANKS_ROWS ? call->ranks : 1);
}

static bool overlap(const Array *a, const Array *b) {
  return a->bytes && b->bytes && a->data < b->data + b->bytes && b->data < a->data + a->bytes;
}

int fmm_check(const Signature *signature, int device, const Call *call, int count) {
  const Parameter *parameters = signature->parameters;
  for (int i = 0; i < count && call->m; i++)
    if (!call->arrays[i].data && fmm_bytes(&parameters[i], call) && parameters[i].role != GATHERED)
      return fmm_fail(FRACTALMM_ERR_PARAM_NULLPTR, "an array is null");
  if (call->m < 0 || call->rank < 0 || call->rank >= call->ranks || call->chunk_rows < 0 || call->chunk_rows > INT32_MAX)
    return REFUSE("a number is out of range");
  if (fmm_has_too_many_rows(call)) return REFUSE("the rows of all ranks must be fewer than 2^31");
  for (int i = 0; i < count; i++) {
    const Array *array = &call->arrays[i];
    const Parameter *p = &parameters[i];
    if (!array->data && (!call->m || p->role == GATHERED)) continue;
    if (array->bytes != fmm_bytes(p, call)) return REFUSE("an array has the wrong size, or has gaps");
    if (!array->bytes) continue;
    if (array->device != device) return REFUSE("the arrays must be on one device");
    if ((uintptr_t)array->data & ((device == ON_CPU ? p->alignment : GPU_ALIGNMENT) - 1))
      return REFUSE("an array must be aligned to its elements, and on a GPU aligned to 16 bytes");
    if (p->role != INPUT && !array->writable) return REFUSE("a result is read-only");
    for (int other = 0; p->role != INPUT && other < i; other++)
      if (overlap(array, &call->arrays[other]) && !(p->role == GATHERED && other == p->shard))
        return REFUSE("a result overlaps another array");
  }
  return 0;
}

/* A gathered array that the caller leaves out is its own shard on one rank, or else part of the workspace. */
static int64_t room_for(const Kernel *kernel, const Call *call, int i) {
  const Parameter *p = &kernel->signature->parameters[i];
  bool apart = call->ranks > 1 || p->shard < 0;
  return p->role == GATHERED && !call->arrays[i].data && apart ? whole_lines(fmm_bytes(p, call)) : 0;
}

int64_t fmm_workspace_size(const Kernel *kernel, const Call *call) {
  int64_t size = 0;
  if (call->m) kernel->workspace_size(call->ranks * call->m, &size, call->ranks);
  for (int i = kernel->signature->y + 1; call->m && i < kernel->signature->count; i++) size += room_for(kernel, call, i);
  return size ? size + CACHE_LINE - 1 : 0;
}

static void started(fractalmm_transport *self, int64_t chunk, void *pieces, int64_t stride, int64_t bytes) { self->status = 0; }
static void arrived(fractalmm_transport *self, int64_t chunk) { self->status = 0; }

static int launch(const Kernel *kernel, const Call *call, char *workspace, void *stream) {
  const Signature *signature = kernel->signature;
  fractalmm_transport alone = {started, NULL, arrived}, *transport = call->transport && call->ranks > 1 ? call->transport : &alone;
  launcher queue;
  W words[SCALARS + MOST_ARRAYS] = {call->m, call->ranks, call->rank, call->chunk_rows, (W)transport, (W)&queue};
  W *unused = &words[SCALARS - 1], a[MOST_ARGUMENTS_OF_RUN];
  *unused = whole_lines((W)workspace);
  for (int i = 0; i < signature->count; i++) {
    const Parameter *p = &signature->parameters[i];
    words[SCALARS + i] = (W)call->arrays[i].data;
    if (p->role != GATHERED || call->arrays[i].data) continue;
    words[SCALARS + i] = room_for(kernel, call, i) ? *unused : words[SCALARS + p->shard];
    *unused += room_for(kernel, call, i);
  }
  for (int i = 0; i < MOST_ARGUMENTS_OF_RUN; i++) a[i] = words[signature->arguments[i]];
  int status = transport->status = 0;
  if (kernel->device != ON_CPU) queue = kernel->launcher, queue.stream = stream, status = fmm_push_context(kernel);
  if (status) return status;
  /* Each argument is one word, and a function ignores those beyond its own. */
  ((RunWithWords)kernel->run)(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12], a[13], a[14],
                              a[15], a[16], a[17], a[18], a[19]);
  if (kernel->device != ON_CPU) status = fmm_pop_context(queue.status);
  if (status || !transport->status) return status;
  if (transport == &alone) return REFUSE("counts must not be negative, and must add up to the rows of x");
  return fmm_fail(FRACTALMM_ERR_RUNTIME_ERROR, "the transport failed");
}

/* Each thread keeps the largest workspace that it has needed. Its first word is its size. */
static pthread_key_t own_workspace;
__attribute__((constructor)) static void make_key(void) { pthread_key_create(&own_workspace, free); }

static int launch_in_own_workspace(const Kernel *kernel, const Call *call, int64_t size) {
  int64_t *memory = pthread_getspecific(own_workspace);
  pthread_setspecific(own_workspace, NULL); /* while a collective waits in Python, a signal handler may make a call */
  if (!memory || *memory < size) {
    free(memory);
    if (!(memory = malloc(sizeof *memory + size))) return fmm_fail(NO_MEMORY, "there is no memory for the kernel's workspace");
    *memory = size;
  }
  int status = launch(kernel, call, (char *)(memory + 1), NULL);
  free(pthread_getspecific(own_workspace)), pthread_setspecific(own_workspace, memory);
  return status;
}

int fmm_enter(const Kernel *kernel, const Call *call, const Array *workspace, void *stream) {
  int status = fmm_check(kernel->signature, kernel->device, call, kernel->signature->count);
  if (status || !call->m) return status;
  int64_t size = fmm_workspace_size(kernel, call);
  if (!workspace && kernel->device == ON_CPU) return launch_in_own_workspace(kernel, call, size);
  if (size && !(workspace && workspace->data)) return fmm_fail(FRACTALMM_ERR_PARAM_NULLPTR, "the workspace is null");
  if (size && (workspace->bytes < size || workspace->device != kernel->device || !workspace->writable))
    return REFUSE("the workspace is too small, read-only, or on another device");
  return launch(kernel, call, size ? workspace->data : NULL, stream);
}
