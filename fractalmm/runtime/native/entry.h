/* The one way into a kernel, from Python, PyTorch and C: `fmm_enter` checks a call against the operator's table of
   parameters, and launches it on a CPU or a GPU. */
#include <stdbool.h>
#include <stddef.h>

#include "launcher.h"
#include "transport.h"
#include "interface.h"

enum { MOST_ARRAYS = 13, SCALARS = 7, MOST_ARGUMENTS_OF_RUN = SCALARS + MOST_ARRAYS, ON_CPU = -1, MOST_GPUS = 64 };
enum { ABSENT, INPUT, RESULT, GATHERED };
enum { OWN_ROWS, EVERY_RANKS_ROWS, SHARE_OF_ROWS };
enum { NO_MEMORY = 1, WRONG_ANSWER = 2 }; /* beside the statuses of interface.h */

/* runtime/entry.py writes these two. */
typedef struct {
  int64_t role;
  int64_t bytes, rows; /* it has `bytes` for each `rows` rows, or in all if `rows` is 0 */
  int64_t whose;       /* rows: the call's own, as many from each rank, or this rank's share of the call's */
  int64_t alignment;
  int64_t shard; /* which input a gathered array is made of; -1 if the kernel needs the two apart */
} Parameter;
typedef struct {
  int64_t count, y, n;
  int64_t arguments[MOST_ARGUMENTS_OF_RUN]; /* what `run` takes: indices into the scalars and then the arrays */
  Parameter parameters[MOST_ARRAYS];
} Signature;

typedef int32_t (*WorkspaceSize)(int64_t rows, int64_t *bytes, int64_t ranks); /* the rows are every rank's */
typedef void (*Run)(void);
typedef struct {
  const Signature *signature;
  WorkspaceSize workspace_size;
  Run run;
  int device;
  void *context; /* these two are for a GPU */
  launcher launcher;
} Kernel;

/* `bytes` is -1 if the elements do not lie side by side. */
typedef struct { char *data; int64_t bytes; int device; bool writable; } Array;
typedef struct {
  int64_t m, ranks, rank, chunk_rows;
  fractalmm_transport *transport; /* one rank needs none */
  Array arrays[MOST_ARRAYS];      /* a gathered one may be left null */
} Call;

/* Kernels count the rows of all ranks in 32 bits. */
static inline bool fmm_has_too_many_rows(const Call *call) { return call->m > 0 && call->ranks > INT32_MAX / call->m; }

/* A collective's call, for whoever knows the rest of its scalars. Relax's libraries hand one to Python, so it never changes. */
typedef int (*RunOnRank)(void *context, int64_t rank, int64_t chunk_rows, fractalmm_transport *transport);

/* A function that fails gives a status, and leaves the reason for this thread's next `fmm_message`. */
int fmm_fail(int status, const char *format, ...);
const char *fmm_message(void);

int64_t fmm_bytes(const Parameter *parameter, const Call *call);
/* The scalars, and the first `count` arrays. */
int fmm_check(const Signature *signature, int device, const Call *call, int count);
int64_t fmm_workspace_size(const Kernel *kernel, const Call *call);
/* With a null `workspace`, a CPU's kernel uses the calling thread's own. */
int fmm_enter(const Kernel *kernel, const Call *call, const Array *workspace, void *stream);

/* known_answers.c. The copies of a device's `Memory` return once they are done. */
typedef struct {
  int (*allocate)(char **data, int64_t bytes);
  void (*release)(void *data);
  int (*upload)(void *to, const void *from, int64_t bytes, void *stream);
  int (*download)(void *to, const void *from, int64_t bytes, void *stream);
} Memory;
extern const Memory fmm_host_memory;
int fmm_check_answers(const Kernel *kernel, const int64_t *known, const Memory *memory, void *stream);

/* cuda.c */
typedef struct { int ordinal, capability, multiprocessors, shared_bytes; char name[256]; } Gpu;
int fmm_describe_gpu(int ordinal, Gpu *gpu); /* -1 is the calling thread's */
int fmm_device_of(const void *address);
/* `kernels` lists the names in the fatbin, each with its bytes of shared memory.
   runtime/known_answers.py writes `known`. */
int fmm_load_on_gpu(Kernel *kernel, int ordinal, const void *fatbin, const char *kernels, const int64_t *known);
int fmm_push_context(const Kernel *kernel);
int fmm_pop_context(int launch_status);
