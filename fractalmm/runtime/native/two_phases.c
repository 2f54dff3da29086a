#include "two_phases.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FIRST_ARRAY = 5 };
_Static_assert(sizeof(fractalmm_executor) == 8 * (1 + FIRST_ARRAY + MOST_ARRAYS), "an executor holds a whole call");

static int choose_for_cpu(const Operator *op, Kernel *kernel) {
  int status = fmm_fail(FRACTALMM_ERR_RUNTIME_ERROR, "the arrays are on the CPU, but the package is for GPUs alone");
  for (const CpuVariant *variant = op->cpus; variant->run && status && status != NO_MEMORY; variant++) {
    char name[32] = " ";
    int length;
    status = 0, kernel->workspace_size = variant->workspace_size, kernel->run = variant->run;
    for (const char *rest = variant->features; !status && sscanf(rest, "%29s%n", name + 1, &length) == 1; rest += length)
      if (!strstr(op->cpu_features(), strcat(name, " "))) status = fmm_fail(FRACTALMM_ERR_RUNTIME_ERROR, "this CPU lacks%s", name);
    if (!status && variant->unproven) status = fmm_check_answers(kernel, op->known_answers, &fmm_host_memory, NULL);
  }
  return status;
}

static int choose_for_gpu(const Operator *op, Kernel *kernel, int device) {
  Gpu gpu;
  int status = fmm_describe_gpu(device, &gpu);
  if (status) return status;
  status = fmm_fail(FRACTALMM_ERR_RUNTIME_ERROR, "the package has no kernel that it runs: %s", gpu.name);
  for (const GpuVariant *variant = op->gpus; variant->library && status && status != NO_MEMORY; variant++) {
    bool fits = variant->least_capability <= gpu.capability && gpu.capability <= variant->most_capability;
    void *library = fits && !variant->run ? dlopen(variant->library, RTLD_NOW) : NULL;
    if (!fits || !(variant->run || library)) continue;
#define PART(field, name) (library ? dlsym(library, "kernel_" name) : (void *)variant->field)
    kernel->workspace_size = PART(workspace_size, "workspace"), kernel->run = PART(run, "run");
    status = fmm_load_on_gpu(kernel, device, PART(image, "image"), variant->kernels, op->known_answers);
  }
  return status;
}

const Kernel *fmm_kernel_on(Operator *op, int device) {
  static pthread_mutex_t choosing = PTHREAD_MUTEX_INITIALIZER;
  if (device >= MOST_GPUS) return fmm_fail(FRACTALMM_ERR_RUNTIME_ERROR, "only the first %d GPUs can be used", MOST_GPUS), NULL;
  Kernel *_Atomic *chosen = &op->kernels[1 + device];
  if (*chosen) return *chosen;
  pthread_mutex_lock(&choosing);
  Kernel *kernel = *chosen ? NULL : malloc(sizeof *kernel);
  if (kernel) {
    *kernel = (Kernel){(const Signature *)op->signature, .device = ON_CPU};
    if (device == ON_CPU ? choose_for_cpu(op, kernel) : choose_for_gpu(op, kernel, device)) free(kernel);
    else *chosen = kernel;
  }
  pthread_mutex_unlock(&choosing);
  return *chosen;
}

/* A pointer does not tell its array's size, so that is taken on trust. */
static Array array_at(void *data, const Parameter *parameter, const Call *call, int device) {
  return (Array){data, data ? fmm_bytes(parameter, call) : 0, device, true};
}

int32_t fmm_first_phase(Operator *op, Call *call, uint64_t *workspace_size, fractalmm_executor *executor) {
  const Signature *signature = (const Signature *)op->signature;
  const fractalmm_transport *transport = call->transport;
  bool can_move = transport && transport->wait && (op->collective == SUMS ? !!transport->swap : !!transport->start);
  if (executor) executor->kernel = NULL;
  if (!workspace_size || !executor || (op->collective && !can_move))
    return fmm_fail(FRACTALMM_ERR_PARAM_NULLPTR, "an argument is null");
  if (call->ranks > INT32_MAX || fmm_has_too_many_rows(call))
    return fmm_fail(FRACTALMM_ERR_PARAM_INVALID, "a number is out of range");
  *executor = (fractalmm_executor){NULL, {call->m, call->ranks, call->rank, call->chunk_rows, (int64_t)transport}};
  int device = ON_CPU;
  for (int i = 0; i < signature->count; i++) {
    char *data = call->arrays[i].data;
    if (data && op->gpus->library) device = fmm_device_of(data);
    call->arrays[i] = array_at(data, &signature->parameters[i], call, device);
    executor->arguments[FIRST_ARRAY + i] = (int64_t)data;
  }
  int status = fmm_check(signature, device, call, signature->count);
  if (status) return status;
  if (!(executor->kernel = fmm_kernel_on(op, device))) return FRACTALMM_ERR_RUNTIME_ERROR;
  return *workspace_size = fmm_workspace_size(executor->kernel, call), FRACTALMM_SUCCESS;
}

int32_t fmm_second_phase(Operator *op, void *workspace, uint64_t workspace_size, fractalmm_executor *executor, void *stream) {
  if (!executor || (!workspace && workspace_size)) return fmm_fail(FRACTALMM_ERR_PARAM_NULLPTR, "executor or workspace is null");
  const Kernel *kernel = NULL;
  for (int i = 0; i <= MOST_GPUS && !kernel; i++) kernel = op->kernels[i] == executor->kernel ? executor->kernel : NULL;
  if (!kernel) return fmm_fail(FRACTALMM_ERR_PARAM_INVALID, "the executor has been run, or is not this operator's");
  if (stream && kernel->device == ON_CPU) return fmm_fail(FRACTALMM_ERR_PARAM_INVALID, "stream must be null on a CPU");
  const int64_t *kept = executor->arguments;
  Call call = {kept[0], kept[1], kept[2], kept[3], (fractalmm_transport *)kept[4]};
  for (int i = 0; i < kernel->signature->count; i++)
    call.arrays[i] = array_at((void *)kept[FIRST_ARRAY + i], &kernel->signature->parameters[i], &call, kernel->device);
  if (workspace_size < (uint64_t)fmm_workspace_size(kernel, &call))
    return fmm_fail(FRACTALMM_ERR_PARAM_INVALID, "the workspace is too small");
  executor->kernel = NULL;
  return fmm_enter(kernel, &call, &(Array){workspace, INT64_MAX, kernel->device, true}, stream);
}
