/* What an export's C interface needs of a GPU. It opens the driver only if the package has kernels for one. */
#include <stddef.h>

#include "launcher.h"

enum { ON_CPU = -1, MISPLACED = -2, MOST_GPUS = 64, ENTRY_ARGUMENTS = 16, MESSAGE_BYTES = 256 };

typedef void (*Any)(void);
typedef struct { const char *features; int32_t (*workspace)(int64_t, int64_t *); Any run; } Variant;

/* Each list here ends with an item of zeros. */
typedef struct { const char *name; int shared_bytes; } GpuKernel;
typedef struct { const char *library; int least_capability, most_capability; const GpuKernel *kernels; } GpuVariant;

/* An input repeats its pattern. A point is an element of y, which must lie between two `ordered` values. */
typedef struct { int64_t bytes, pattern_bytes; const char *pattern; } Input;
typedef struct { int64_t row, column; int32_t low, high; } Point;
typedef struct {
  int collective, y_bytes, y_is_float, count;
  int64_t n;
  const int64_t *rows; /* of each call, rising */
  const Input *inputs;
  const Point *points; /* `count` of them */
} KnownAnswers;

typedef struct { Variant variant; void *context; launcher launcher; } Loaded;
typedef struct { const GpuVariant *variants; KnownAnswers known; Loaded *_Atomic loaded[MOST_GPUS]; } GpuOperator;

#pragma GCC visibility push(hidden)
/* The GPU that holds all the arrays that are not null, aligned as its kernels need; or ON_CPU, or MISPLACED. */
int fmm_device_of(const GpuOperator *op, const void *const *arrays, size_t count);
/* The first variant that runs on that GPU and gives the known answers there; or null, with the reason. */
const Variant *fmm_gpu_variant(GpuOperator *op, int device, char *message);
/* Null unless `variant` is one that `fmm_gpu_variant` gave for this operator. */
const Loaded *fmm_loaded(const GpuOperator *op, const void *variant);
/* `count` arguments are filled in, and the launcher follows them. It gives the driver's status. */
int fmm_gpu_run(const Loaded *loaded, int64_t *arguments, int count, void *stream, char *message);
#pragma GCC visibility pop
