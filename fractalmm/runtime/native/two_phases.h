/* An export's C interface. Its generated functions pass an `Operator` and their arguments to these. */
#include "entry.h"

/* Both lists are best first, and end with an item of zeros. */
typedef struct { const char *features; WorkspaceSize workspace_size; Run run; bool unproven; } CpuVariant;
typedef struct {
  const char *library, *kernels;
  int least_capability, most_capability;
  WorkspaceSize workspace_size; /* these three are null unless it is linked in */
  Run run;
  const void *image;
} GpuVariant;
typedef struct {
  const int64_t *signature, *known_answers;
  enum { ALONE, GATHERS, SUMS } collective;
  const CpuVariant *cpus;
  const GpuVariant *gpus;
  const char *(*cpu_features)(void);
  Kernel *_Atomic kernels[1 + MOST_GPUS]; /* the CPU's, and then each GPU's */
} Operator;

/* The best variant that runs there, and gives known answers if it must; or null, and `fmm_message` says why. */
const Kernel *fmm_kernel_on(Operator *op, int device);
int32_t fmm_first_phase(Operator *op, Call *call, uint64_t *workspace_size, fractalmm_executor *executor);
int32_t fmm_second_phase(Operator *op, void *workspace, uint64_t workspace_size, fractalmm_executor *executor, void *stream);
