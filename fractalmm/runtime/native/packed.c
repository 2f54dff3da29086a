#include "packed.h"

#include <dlfcn.h>
#include <stdio.h>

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
  return (Array){(char *)tensor->data + tensor->byte_offset, bytes, ON_CPU, true};
}

static int enter(Operator *op, const TVMFFIAny *arguments, int32_t count) {
  const Signature *signature = (const Signature *)op->signature;
  Call call = {.ranks = 1};
  for (int i = 0, next = 0; i < signature->count; i++) {
    if (signature->parameters[i].role == ABSENT) continue;
    const DLTensor *tensor = next < count ? tensor_of(&arguments[next++]) : NULL;
    if (!tensor) return fmm_fail(FRACTALMM_ERR_PARAM_INVALID, "an argument is missing, or is no tensor");
    if (tensor->device.device_type != kDLCPU) return fmm_fail(FRACTALMM_ERR_RUNTIME_ERROR, "it is for CPUs, and a tensor is on another device");
    call.arrays[i] = array_of(tensor);
  }
  call.m = call.arrays[signature->y].bytes / signature->parameters[signature->y].bytes;
  const Kernel *kernel = fmm_kernel_on(op, ON_CPU);
  return kernel ? fmm_enter(kernel, &call, NULL, NULL) : FRACTALMM_ERR_RUNTIME_ERROR;
}

int fmm_packed(Operator *op, const TVMFFIAny *arguments, int32_t count) {
  int status = enter(op, arguments, count);
  return status ? raise_error(status) : 0;
}
