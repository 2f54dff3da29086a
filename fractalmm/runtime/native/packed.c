#include "packed.h"

#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <tvm/ffi/extra/c_env_api.h>

enum { RAISED = -1 };

/* TVM's loader fills these in. A GPU's workspace comes from TVM's pool, as those of its own kernels do. */
__attribute__((weak)) void *(*__TVMBackendAllocWorkspace)(int device_type, int device, uint64_t bytes, int code, int bits);
__attribute__((weak)) int (*__TVMBackendFreeWorkspace)(int device_type, int device, void *data);

/* OpenMP's idle threads would crash if it were unloaded with this library. */
__attribute__((constructor)) static void keep_openmp(void) { dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE); }

static int raise_error(int status) {
  const char *kind = status == NO_MEMORY ? "MemoryError" : status == FRACTALMM_ERR_PARAM_INVALID ? "ValueError" : "RuntimeError";
  char text[1100];
  snprintf(text, sizeof text, "fractalmm's kernel cannot run: %s.", fmm_message());
  return TVMFFIErrorSetRaisedFromCStr(kind, text), -1;
}

static const DLTensor *tensor_of(const TVMFFIAny *value) {
  if (value->type_index == kTVMFFITensor) return (const DLTensor *)(value->v_obj + 1);
  return value->type_index == kTVMFFIDLTensorPtr ? value->v_ptr : NULL;
}

static Array array_of(const DLTensor *tensor) {
  int64_t elements = 1;
  bool has_gaps = false;
  for (int axis = tensor->ndim - 1; axis >= 0; elements *= tensor->shape[axis--])
    has_gaps |= tensor->strides && tensor->shape[axis] > 1 && tensor->strides[axis] != elements;
  int64_t bytes = has_gaps && elements ? -1 : elements * tensor->dtype.bits / 8;
  int device = tensor->device.device_type == kDLCUDA ? tensor->device.device_id : ON_CPU;
  return (Array){(char *)tensor->data + tensor->byte_offset, bytes, device, true};
}

static int enter_on_gpu(const Kernel *kernel, const Call *call) {
  Array workspace = {NULL, fmm_workspace_size(kernel, call), kernel->device, true};
  if (workspace.bytes) workspace.data = __TVMBackendAllocWorkspace(kDLCUDA, kernel->device, workspace.bytes, kDLUInt, 8);
  int status = fmm_enter(kernel, call, &workspace, TVMFFIEnvGetStream(kDLCUDA, kernel->device));
  if (workspace.data) __TVMBackendFreeWorkspace(kDLCUDA, kernel->device, workspace.data);
  return status;
}

static int run(const Kernel *kernel, const Call *call) {
  return kernel->device == ON_CPU ? fmm_enter(kernel, call, NULL, NULL) : enter_on_gpu(kernel, call);
}

/* Whether it was `found`, and whether its `answer` was true. It gives -1 if that raised an error. */
static int call_global(const char *name, TVMFFIAny *arguments, int32_t count, bool *found, bool *answer) {
  TVMFFIObjectHandle function = NULL;
  TVMFFIAny result = {kTVMFFINone};
  int status = TVMFFIFunctionGetGlobal(&(TVMFFIByteArray){name, strlen(name)}, &function);
  if ((*found = function)) status = TVMFFIFunctionCall(function, arguments, count, &result), TVMFFIObjectDecRef(function);
  return *answer = result.type_index == kTVMFFIBool && result.v_int64, status;
}

typedef struct { const Kernel *kernel; Call call; } Gathering;
static int run_on_rank(void *context, int64_t rank, int64_t chunk_rows, fractalmm_transport *transport) {
  Gathering *own = context;
  if (!own->call.m) return 0;
  own->call.rank = rank, own->call.chunk_rows = chunk_rows, own->call.transport = transport;
  return run(own->kernel, &own->call);
}

/* Through the host's transport, if it has one for this thread. Otherwise TVM's own AllGather goes first. */
static int gather(const Kernel *kernel, Call call, TVMFFIAny x, TVMFFIAny gathered) {
  Gathering own = {kernel, call};
  Array *rows = &call.arrays[kernel->signature->y + 1];
  TVMFFIAny offer[] = {x, gathered, {kTVMFFIInt, .v_int64 = (int64_t)run_on_rank}, {kTVMFFIInt, .v_int64 = (int64_t)&own}};
  bool found, served = false;
  if (kernel->device == ON_CPU && call_global("fractalmm.all_gather", offer, 4, &found, &served)) return RAISED;
  if (served) return 0;
  if (call_global("runtime.disco.allgather", (TVMFFIAny[]){x, {kTVMFFIBool, .v_int64 = 1}, gathered}, 3, &found, &served)) return RAISED;
  if (!found) return fmm_fail(FRACTALMM_ERR_RUNTIME_ERROR, "it gathers, but there are no ranks. Use fractalmm.relax.ranks()");
  call.arrays[0] = *rows, *rows = (Array){NULL}, call.m *= call.ranks, call.ranks = 1;
  return run(kernel, &call);
}

static int enter(Operator *op, const TVMFFIAny *arguments, int32_t count) {
  const Signature *signature = (const Signature *)op->signature;
  Call call = {.ranks = 1};
  for (int i = 0, next = 0; i < signature->count; i++) {
    if (signature->parameters[i].role == ABSENT) continue;
    const DLTensor *tensor = next < count ? tensor_of(&arguments[next++]) : NULL;
    if (!tensor) return fmm_fail(FRACTALMM_ERR_PARAM_INVALID, "an argument is missing, or is no tensor");
    if (tensor->device.device_type != kDLCPU && tensor->device.device_type != kDLCUDA)
      return fmm_fail(FRACTALMM_ERR_PARAM_INVALID, "a tensor is neither on the CPU nor on an NVIDIA GPU");
    call.arrays[i] = array_of(tensor);
  }
  const Array *y = &call.arrays[signature->y];
  call.m = call.arrays[0].bytes / signature->parameters[0].bytes;
  if (op->collective && call.m > 0) call.ranks = y[1].bytes / call.arrays[0].bytes;
  if (y->device == ON_CPU ? !op->cpus->run : !op->gpus->library)
    return fmm_fail(FRACTALMM_ERR_RUNTIME_ERROR, "the tensors are on %s, which was not among the pass's targets",
                    y->device == ON_CPU ? "the CPU" : "a GPU");
  const Kernel *kernel = fmm_kernel_on(op, y->device);
  if (!kernel) return FRACTALMM_ERR_RUNTIME_ERROR;
  return op->collective ? gather(kernel, call, arguments[0], arguments[count - 1]) : run(kernel, &call);
}

int fmm_packed(Operator *op, const TVMFFIAny *arguments, int32_t count) {
  int status = enter(op, arguments, count);
  return status == RAISED ? -1 : status ? raise_error(status) : 0;
}
